"""A simulated device: the real trainer and codecs, on a timetable from its speed and channel."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from fedflock.simulation.timing import Timing
from fedflock_client.codec_state import CodecState
from fedflock_client.learners.shard import Shard
from fedflock_client.learners.trainer import BATCHES_SCORED_FIRST
from fedflock_common.errors import PeerError
from fedflock_common.links import Direction
from fedflock_common.models.training import WorkMetrics
from fedflock_common.wire.orders import INLINE_BYTES, Order, Report, ShardSummary, Transfer
from fedflock_server.jobs.model_version import CachedModel, EncodedModel, ModelVersion


@dataclass
class Errand:
    """An order under way, and when each of its parts ends."""

    order: Order
    version: ModelVersion
    encoded: EncodedModel
    received_s: float
    downloaded_s: float
    computed_s: float
    reported_s: float = math.inf
    """Known once the work is done, like all below."""
    metrics: WorkMetrics = field(default_factory=WorkMetrics)
    update: bytes = b""
    failure: str = ""


class VirtualDevice:
    def __init__(self, id: str, shards: Mapping[str, Shard], timing: Timing) -> None:
        self.id, self.timing = id, timing
        self._shards = shards
        self.errand: Errand | None = None
        self.present = False
        self._frozen: dict[str, bytes] = defaultdict(bytes)
        self._codec_states: dict[str, CodecState] = defaultdict(CodecState)

    def shards(self) -> dict[str, ShardSummary]:
        return {
            task: shard.shard_summary(
                [self.timing.training_sample_s(shard.shape, each) for each in shard.settings]
            )
            for task, shard in self._shards.items()
        }

    def begin(self, order: Order, version: ModelVersion, now: float) -> Errand:
        timing, task = self.timing, order.task
        encoded = version.encode_for(
            order.codec, CachedModel(self._frozen[task], self._codec_states[task].model_tag)
        )
        received_s = timing.message("down", now)
        inline = order.codec == "none" and len(encoded.data) <= INLINE_BYTES
        asked_s = now if inline else timing.message("up", received_s)
        size = timing.charged_bytes("down", len(encoded.data))
        downloaded_s = timing.transfer("down", asked_s, size)
        computed_s = downloaded_s + self._compute_s(order)
        self.errand = Errand(order, version, encoded, received_s, downloaded_s, computed_s)
        return self.errand

    def work(self, errand: Errand) -> None:
        """Only when its time is up, so that an errand that is stopped costs us nothing."""
        order, encoded, timing = errand.order, errand.encoded, self.timing
        codec_state = self._codec_states[order.task]
        weights = codec_state.receive(
            encoded.data, order.codec, encoded.model_tag, encoded.reference
        )
        self._frozen[order.task] = errand.version.frozen_digest
        trained, errand.metrics = self._shards[order.task].perform(order, weights)
        try:
            errand.update = b"" if trained is None else codec_state.send(trained, order.codec)
        except PeerError as error:
            errand.failure = str(error)
        if errand.update:
            size = timing.charged_bytes("up", len(errand.update))
            errand.reported_s = timing.transfer("up", errand.computed_s, size)
        else:
            errand.reported_s = timing.message("up", errand.computed_s)

    def finish(self, errand: Errand) -> Report:
        if errand.update:
            self._codec_states[errand.order.task].delivered()
        report = self.stop(errand, errand.reported_s)
        metrics = replace(errand.metrics, compute_s=report.metrics.compute_s)
        status = "failed" if errand.failure else "done"
        return replace(report, status=status, reason=errand.failure, metrics=metrics)  # type: ignore[arg-type]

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
        metrics, upload = WorkMetrics(), None
        if until_s > errand.downloaded_s and errand.computed_s > errand.downloaded_s:
            compute_s = min(until_s, errand.computed_s) - errand.downloaded_s
            done = compute_s / (errand.computed_s - errand.downloaded_s)
            metrics = WorkMetrics(int(done * self._trained(errand.order)), compute_s)
        download = self._transfer("down", errand, errand.received_s, errand.downloaded_s, until_s)
        if errand.update:
            # The server times an upload from the arrival of its header.
            header_s = self.timing.message("up", errand.computed_s)
            upload = self._transfer("up", errand, header_s, errand.reported_s, until_s)
        return Report(
            order=errand.order.id,
            status="stopped",
            metrics=metrics,
            download=download,
            upload=upload,
        )

    def _transfer(
        self, direction: Direction, errand: Errand, start_s: float, end_s: float, until_s: float
    ) -> Transfer | None:
        size = self.timing.charged_bytes(
            direction, len(errand.encoded.data if direction == "down" else errand.update)
        )
        if not size or until_s <= start_s:
            return None
        if until_s < end_s:
            size = min(size, self.timing.carried(direction, start_s, until_s))
        return Transfer(size, max(min(until_s, end_s) - start_s, 0.0))
