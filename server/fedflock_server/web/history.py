"""The sums over `rounds.jsonl`. Each line is read once, however often the page is drawn."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, ValidationError

from fedflock_common.errors import InputError
from fedflock_server.state.records import DeviceRecord, RoundRecord, Summary

MAX_BARS = 40
"""Of a larger round, the timeline shows the devices that finished last."""

Bar = tuple[str, str, float, float, float, float, float]
"""A device, its outcome, its start, its seconds of download, compute and upload, and its end."""


class RoundTimeline(BaseModel):
    """A round on the timeline."""

    task: str
    round: int
    started_s: float
    finished_s: float
    chosen: int
    bars: list[Bar]
    under_way: bool = False


def slowest(bars: Iterable[Bar]) -> list[Bar]:
    return sorted(bars, key=lambda bar: -bar[-1])[:MAX_BARS]


@dataclass
class Tally:
    """One device's part in the run."""

    rounds: int = 0
    missed: int = 0
    ended: int = 0
    kept_waiting_s: float = 0.0
    """In the rounds that it ended, from the last but one to its own finish."""
    causes: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """What it spent its time on in those rounds, in seconds."""


@dataclass
class Curve:
    """One task, round by round."""

    times_s: list[float] = field(default_factory=list)
    durations_s: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)


class History:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "rounds.jsonl"
        self._offsets = array("q", [0])
        self.curves: dict[str, Curve] = defaultdict(Curve)
        self.tallies: dict[str, Tally] = defaultdict(Tally)
        self.outcomes: Counter[str] = Counter()
        self.spent_s = dict.fromkeys(("compute", "transfer", "waiting", "other"), 0.0)
        """Of the chosen devices' time. They wait for slower ones; other is probes and scoring."""

    @property
    def rounds(self) -> int:
        return len(self._offsets) - 1

    def catch_up(self, summary: Summary) -> None:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offsets[-1])
                for line in file:
                    if not line.endswith(b"\n"):
                        break  # it is being written
                    record = RoundRecord.model_validate_json(line)
                    self._add(record, summary.tasks[record.task].metric)
                    self._offsets.append(self._offsets[-1] + len(line))
        except OSError as error:
            raise InputError(f"cannot read {self._path}: {error.strerror}") from None
        except (ValidationError, KeyError):
            raise InputError(
                f"{self._path}, line {self.rounds + 1}: this is no round of that run"
            ) from None

    def laps(self, end: int, most: int) -> list[RoundTimeline]:
        """The last of the first `end` rounds."""
        end = min(end, self.rounds)
        first, last = self._offsets[max(0, end - most)], self._offsets[end]
        with self._path.open("rb") as file:
            file.seek(first)
            lines = file.read(last - first).splitlines()
        return [_lap(RoundRecord.model_validate_json(line)) for line in lines]

    def _add(self, record: RoundRecord, metric: str) -> None:
        curve, length_s = self.curves[record.task], record.finished_s - record.started_s
        curve.times_s.append(record.finished_s)
        curve.durations_s.append(length_s)
        curve.scores.append(getattr(record, f"validation_{metric}") or 0.0)
        closed_s = max((device.finished_s for device in record.devices), default=0.0)
        for device in record.devices:
            tally = self.tallies[device.id]
            tally.rounds += 1
            tally.missed += device.outcome != "accepted"
            self.outcomes[device.outcome] += 1
            download_s, compute_s, upload_s = _parts(device)
            waiting_s = closed_s - device.finished_s
            self.spent_s["compute"] += compute_s
            self.spent_s["transfer"] += download_s + upload_s
            self.spent_s["waiting"] += waiting_s
            self.spent_s["other"] += max(
                0, length_s - download_s - compute_s - upload_s - waiting_s
            )
        awaited = (device for device in record.devices if device.outcome != "surplus")
        if last := sorted(awaited, key=lambda device: device.finished_s)[-2:]:
            self._blame(last[-1], last[-1].finished_s - last[0].finished_s)

    def _blame(self, device: DeviceRecord, lead_s: float) -> None:
        tally, own_s = self.tallies[device.id], device.finished_s - device.started_s
        tally.ended += 1
        tally.kept_waiting_s += lead_s
        if device.outcome == "accepted":
            compute_s = _parts(device)[1]
            tally.causes["compute"] += compute_s
            tally.causes["link"] += own_s - compute_s
        else:
            tally.causes["missed"] += own_s


def _parts(device: DeviceRecord) -> tuple[float, float, float]:
    """A device measures these itself, so together they are held to the time that it took."""
    parts = [seconds or 0.0 for seconds in (device.download_s, device.compute_s, device.upload_s)]
    scale = min(1.0, (device.finished_s - device.started_s) / (sum(parts) or 1))
    return parts[0] * scale, parts[1] * scale, parts[2] * scale


def _lap(record: RoundRecord) -> RoundTimeline:
    def bar(device: DeviceRecord) -> Bar:
        times = (device.started_s, *_parts(device), device.finished_s)
        start, down, compute, up, end = (round(seconds, 3) for seconds in times)
        return device.id, device.outcome, start, down, compute, up, end

    return RoundTimeline(
        task=record.task,
        round=record.round,
        started_s=record.started_s,
        finished_s=record.finished_s,
        chosen=len(record.devices),
        bars=slowest(map(bar, record.devices)),
    )
