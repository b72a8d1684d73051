"""A simulated device: the real trainer, on a timetable from its compute model and channel."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from fedflock.common.links import Direction
from fedflock.common.tensors import Weights
from fedflock.common.training import Effort
from fedflock.common.work import UPLOADING, Holding, Order, Report, Transfer
from fedflock.edge_client.shard import Shard
from fedflock.edge_client.trainer import BATCHES_SCORED_FIRST
from fedflock.server.global_model import GlobalModel
from fedflock.simulation.timing import Timing


@dataclass(frozen=True)
class Errand:
    """An order under way, and when each of its parts ends."""

    order: Order
    weights: Weights
    size: int
    update_size: int
    received_s: float
    downloaded_s: float
    computed_s: float
    reported_s: float


class VirtualDevice:
    def __init__(self, id: str, shards: Mapping[str, Shard], timing: Timing) -> None:
        self.id, self.timing = id, timing
        self._shards = shards
        self.errand: Errand | None = None
        self.present = False
        self.frozen: dict[str, bytes] = {}
        """By task, the digest of the frozen tensors that it has been sent."""

    def holdings(self) -> dict[str, Holding]:
        return {
            task: shard.holding(
                [self.timing.training_sample_s(shard.shape, each) for each in shard.settings]
            )
            for task, shard in self._shards.items()
        }

    def begin(self, order: Order, model: GlobalModel, now: float) -> Errand:
        timing = self.timing
        size = len(model.parcel_for(self.frozen.get(order.task, b"")).data)
        update_size = len(model.part.data)
        self.frozen[order.task] = model.frozen_digest
        received_s = timing.message("down", now)
        asked_s = timing.message("up", received_s)
        downloaded_s = timing.transfer("down", asked_s, timing.charged_bytes("down", size))
        computed_s = downloaded_s + self._compute_s(order)
        if order.work not in UPLOADING:
            reported_s = timing.message("up", computed_s)
        else:
            reported_s = timing.transfer("up", computed_s, timing.charged_bytes("up", update_size))
        self.errand = Errand(
            order, model.state, size, update_size, received_s, downloaded_s, computed_s, reported_s
        )
        return self.errand

    def finish(self, errand: Errand) -> tuple[Report, Weights | None]:
        """Do the work only now, so that an errand that is stopped costs us nothing."""
        order = errand.order
        update, effort = self._shards[order.task].perform(order, errand.weights)
        report = self._measure(errand, errand.reported_s)
        effort = replace(effort, compute_s=report.effort.compute_s)
        self.errand = None
        return replace(report, status="done", effort=effort), update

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
        return len(self._shards[order.task]) * order.training.epochs if order.work == "train" else 0

    def _measure(self, errand: Errand, until_s: float) -> Report:
        """What the device would have measured of the errand by `until_s`."""
        effort, upload = Effort(), None
        if until_s > errand.downloaded_s and errand.computed_s > errand.downloaded_s:
            compute_s = min(until_s, errand.computed_s) - errand.downloaded_s
            done = compute_s / (errand.computed_s - errand.downloaded_s)
            effort = Effort(int(done * self._trained(errand.order)), compute_s)
        download = self._transfer("down", errand, errand.received_s, errand.downloaded_s, until_s)
        if errand.order.work in UPLOADING:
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
            direction, errand.size if direction == "down" else errand.update_size
        )
        if not size or until_s <= start_s:
            return None
        if until_s < end_s:
            size = min(size, self.timing.carried(direction, start_s, until_s))
        return Transfer(size, max(min(until_s, end_s) - start_s, 0.0))
