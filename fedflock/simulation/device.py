"""A simulated device: the real trainer and codecs, on a timetable from its speed and channel."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from fedflock.simulation.timing import Timing
from fedflock_client.codec_state import Coder
from fedflock_client.learners.shard import Shard
from fedflock_client.learners.trainer import BATCHES_SCORED_FIRST
from fedflock_common.errors import PeerError
from fedflock_common.links import Direction
from fedflock_common.models.training import Effort
from fedflock_common.wire.orders import INLINE_BYTES, Holding, Order, Report, Transfer
from fedflock_server.jobs.model_version import Edition, Held, Parcel


@dataclass
class Errand:
    """An order under way, and when each of its parts ends."""

    order: Order
    edition: Edition
    parcel: Parcel
    received_s: float
    downloaded_s: float
    computed_s: float
    reported_s: float = math.inf
    """Known once the work is done, like all below."""
    effort: Effort = field(default_factory=Effort)
    update: bytes = b""
    failure: str = ""


class VirtualDevice:
    def __init__(self, id: str, shards: Mapping[str, Shard], timing: Timing) -> None:
        self.id, self.timing = id, timing
        self._shards = shards
        self.errand: Errand | None = None
        self.present = False
        self._frozen: dict[str, bytes] = defaultdict(bytes)
        self._coders: dict[str, Coder] = defaultdict(Coder)

    def holdings(self) -> dict[str, Holding]:
        return {
            task: shard.holding(
                [self.timing.training_sample_s(shard.shape, each) for each in shard.settings]
            )
            for task, shard in self._shards.items()
        }

    def begin(self, order: Order, edition: Edition, now: float) -> Errand:
        timing, task = self.timing, order.task
        parcel = edition.parcel(order.codec, Held(self._frozen[task], self._coders[task].edition))
        received_s = timing.message("down", now)
        inline = order.codec == "none" and len(parcel.data) <= INLINE_BYTES
        asked_s = now if inline else timing.message("up", received_s)
        size = timing.charged_bytes("down", len(parcel.data))
        downloaded_s = timing.transfer("down", asked_s, size)
        computed_s = downloaded_s + self._compute_s(order)
        self.errand = Errand(order, edition, parcel, received_s, downloaded_s, computed_s)
        return self.errand

    def work(self, errand: Errand) -> None:
        """Only when its time is up, so that an errand that is stopped costs us nothing."""
        order, parcel, timing = errand.order, errand.parcel, self.timing
        coder = self._coders[order.task]
        weights = coder.receive(parcel.data, order.codec, parcel.edition, parcel.reference)
        self._frozen[order.task] = errand.edition.frozen_digest
        trained, errand.effort = self._shards[order.task].perform(order, weights)
        try:
            errand.update = b"" if trained is None else coder.send(trained, order.codec)
        except PeerError as error:
            errand.failure = str(error)
        if errand.update:
            size = timing.charged_bytes("up", len(errand.update))
            errand.reported_s = timing.transfer("up", errand.computed_s, size)
        else:
            errand.reported_s = timing.message("up", errand.computed_s)

    def finish(self, errand: Errand) -> Report:
        if errand.update:
            self._coders[errand.order.task].delivered()
        report = self.stop(errand, errand.reported_s)
        effort = replace(errand.effort, compute_s=report.effort.compute_s)
        status = "failed" if errand.failure else "done"
        return replace(report, status=status, reason=errand.failure, effort=effort)  # type: ignore[arg-type]

    def stop(self, errand: Errand, now: float) -> Report:
        self.errand = None
        return self._measure(errand, min(now, errand.reported_s))

    def _compute_s(self, order: Order) -> float:
        shard, training = self._shards[order.task], order.training
        if order.work == "check link":
            return 0.0
        batches = order.probe_batches if order.work == "probe" else BATCHES_SCORED_FIRST
        scored = min(len(shard), batches * training.batch_size)
        if order.work == "evaluate":
            scored = sum(map(len, shard.held_back))
        seconds = scored * self.timing.scoring_sample_s(shard.shape, training)
        return seconds + self._trained(order) * self.timing.training_sample_s(shard.shape, training)

    def _trained(self, order: Order) -> int:
        if order.work != "train":
            return 0
        shard, training = self._shards[order.task], order.training
        if not order.samples:
            return len(shard) * training.epochs
        whole, rest = divmod(order.samples, len(shard))  # the last pass is at least a batch
        return whole * len(shard) + (rest and min(max(rest, training.batch_size), len(shard)))

    def _measure(self, errand: Errand, until_s: float) -> Report:
        """What the device would have measured of the errand by `until_s`."""
        effort, upload = Effort(), None
        if until_s > errand.downloaded_s and errand.computed_s > errand.downloaded_s:
            compute_s = min(until_s, errand.computed_s) - errand.downloaded_s
            done = compute_s / (errand.computed_s - errand.downloaded_s)
            effort = Effort(int(done * self._trained(errand.order)), compute_s)
        download = self._transfer("down", errand, errand.received_s, errand.downloaded_s, until_s)
        if errand.update:
            # The server times an upload from the arrival of its header.
            header_s = self.timing.message("up", errand.computed_s)
            upload = self._transfer("up", errand, header_s, errand.reported_s, until_s)
        return Report(
            order=errand.order.id, status="stopped", effort=effort, download=download, upload=upload
        )

    def _transfer(
        self, direction: Direction, errand: Errand, start_s: float, end_s: float, until_s: float
    ) -> Transfer | None:
        size = self.timing.charged_bytes(
            direction, len(errand.parcel.data if direction == "down" else errand.update)
        )
        if not size or until_s <= start_s:
            return None
        if until_s < end_s:
            size = min(size, self.timing.carried(direction, start_s, until_s))
        return Transfer(size, max(min(until_s, end_s) - start_s, 0.0))
