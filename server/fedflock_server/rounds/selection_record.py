"""A task's last selection, kept so that an operator can ask why a device was left out.

The explanations are written only on request, so that keeping it does not slow a round.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from fedflock_common.io.text import count
from fedflock_server.fleet.assignment import Assignment
from fedflock_server.selection.base import Candidate
from fedflock_server.state.run_state import DeviceProfile


@dataclass(frozen=True, kw_only=True)
class SelectionRecord:
    """The facts of one round's selection, kept to explain why each device was chosen or not."""

    task: str
    number: int
    cluster: int
    started_s: float
    made_s: float
    candidates: Mapping[str, Candidate]
    reasons: Mapping[str, str]
    assignments: Sequence[Assignment]
    features: frozenset[str]
    """Those that the task requires."""
    connected: Collection[str]
    silent: Collection[str]
    """Probed, with no answer in time."""
    busy: Mapping[str, Assignment]
    resting: Mapping[str, str]
    """Devices in backoff, each with its last failure if it has had one."""
    set_aside: Mapping[str, str]
    """Devices that keep failing the guards, each with the reason."""

    def explain(self, id: str, device: DeviceProfile) -> tuple[str, str]:
        """Returns a short verdict on the device, and the facts behind it."""
        if id in self.reasons:
            return "chosen", self.reasons[id]
        if candidate := self.candidates.get(id):
            if candidate.cluster == self.cluster:
                return "passed over", self._compare(candidate)
            return "in another cluster", "it was free, but the selector did not borrow it"
        if id not in self.connected:
            return "away", "it was not connected"
        if missing := self.features - device.features:
            return "unsupported", f"it does not support {', '.join(sorted(missing))}"
        if self.task not in device.shards:
            return "without data", "it holds no samples for this task"
        if id in self.silent:
            return "too slow to answer", "it did not score the model within the report window"
        if id in self.set_aside:
            return "set aside", self.set_aside[id]
        if id in self.resting:
            return "resting", self.resting[id] or "it declined work"
        if busy := self.busy.get(id):
            return "busy", f"it was still at round {busy.order.round} of {busy.order.task}"
        return "in another cluster", "it was reserved for that cluster's own task"

    def _compare(self, candidate: Candidate) -> str:
        """The candidate's measurements, each beside the range among the chosen devices."""
        latencies, samples, losses, turns = self._chosen
        facts = [f"needs {candidate.latency_s:.2f} s (the chosen: {latencies})"]
        facts.append(f"{count(candidate.samples, 'sample')} ({samples})")
        if (loss := _loss(candidate)) is not None and losses:
            facts.append(f"loss {loss:.2f} ({losses})")
        facts.append(f"{count(candidate.times_chosen, 'turn')} ({turns})")
        return ", ".join(facts)

    @cached_property
    def _chosen(self) -> tuple[str, str, str, str]:
        chosen = [self.candidates[id] for id in self.reasons]
        return (
            _span([each.latency_s for each in chosen], ".2f"),
            _span([each.samples for each in chosen], "d"),
            _span([loss for each in chosen if (loss := _loss(each)) is not None], ".2f"),
            _span([each.times_chosen for each in chosen], "d"),
        )


def _loss(candidate: Candidate) -> float | None:
    return candidate.loss if candidate.probe_loss is None else candidate.probe_loss


def _span(values: Sequence[float], pattern: str) -> str:
    ends = (min(values), max(values)) if values else ()
    return " to ".join(dict.fromkeys(format(end, pattern) for end in ends))
