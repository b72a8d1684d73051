"""Reads what devices report, and clamps every value before anything relies on it."""

import math
from dataclasses import replace
from typing import Any

from fedflock_common.errors import PeerError
from fedflock_common.io.text import printable
from fedflock_common.models.score import MAX_CONFUSION_CLASSES, Score
from fedflock_common.models.training import WorkMetrics
from fedflock_common.wire.orders import Report, ShardSummary, Status, Transfer
from fedflock_common.wire.v1 import fleet_pb2, work_pb2
from fedflock_server.jobs.global_model import GlobalModel

MAX_SAMPLES = 10**9
_MAX_LABEL_SQUARES = 1e100
_SAMPLE_S = (1e-9, 3600.0)
_STATUSES: dict[int, Status] = {
    work_pb2.STATUS_DONE: "done",
    work_pb2.STATUS_STOPPED: "stopped",
    work_pb2.STATUS_DECLINED: "declined",
}


def read_shard_summary(task: str, message: fleet_pb2.Holding, model: GlobalModel) -> ShardSummary:
    classes, settings = len(model.data.layout.classes), len(model.spec.training)
    if len(message.labels) not in (0, classes) or len(message.seconds_per_sample) != settings:
        raise PeerError(f"what it holds for {task} does not fit the task")
    labels = tuple(min(number, MAX_SAMPLES) for number in message.labels)
    return ShardSummary(
        samples=min(message.samples, MAX_SAMPLES),
        labels=labels if any(labels) else (),
        seconds_per_sample=tuple(_within(each, *_SAMPLE_S) for each in message.seconds_per_sample),
    )


def read_score(message: work_pb2.Score, classes: int) -> Score:
    """`classes` is 0 in regression. An inconsistent score is read as empty."""
    samples, seen, correct = message.samples, tuple(message.seen), tuple(message.correct)
    if classes and message.HasField("unclassed_correct"):
        right, none = message.unclassed_correct, (0,) * classes
        score = Score(samples, message.loss_sum, none, none, unclassed_correct=right)
        return score if right <= samples and 0 < samples <= MAX_SAMPLES else Score()
    sound = len(seen) == len(correct) == classes and all(map(int.__le__, correct, seen))
    if not (sound and 0 < samples <= MAX_SAMPLES and (not classes or sum(seen) == samples)):
        return Score()
    if classes:
        confusion = _read_confusion(message, classes)
        return Score(samples, message.loss_sum, seen, correct, confusion=confusion)
    score = Score(samples, message.loss_sum, squared_error_sum=message.squared_error_sum)
    total, squares = message.label_sum, message.label_square_sum
    sent = message.HasField("label_sum") and message.HasField("label_square_sum")
    # No labels have a mean whose square exceeds their mean square. NaN fails this test too.
    possible = total * total <= 1.001 * samples * squares and squares <= _MAX_LABEL_SQUARES
    return replace(score, label_sum=total, label_square_sum=squares) if sent and possible else score


def _read_confusion(message: work_pb2.Score, classes: int) -> tuple[int, ...]:
    """Empty unless its rows and its diagonal agree with the counts by class."""
    if classes > MAX_CONFUSION_CLASSES or len(message.confusion) != classes**2:
        return ()
    cells = list(message.confusion)
    totals = [sum(cells[start : start + classes]) for start in range(0, len(cells), classes)]
    agrees = totals == list(message.seen) and cells[:: classes + 1] == list(message.correct)
    return tuple(cells) if agrees else ()


def read_report(
    message: work_pb2.Report, model_bytes: int, elapsed_s: float, upload: Transfer | None
) -> Report:
    """Nothing can have taken longer than `elapsed_s`, the time since the order was sent."""
    metrics, download = message.effort, message.download
    losses: dict[str, Any] = {  # the coordinator bounds these
        name: getattr(metrics, name)
        for name in ("loss", "rms_loss", "loss_before")
        if metrics.HasField(name)
    }
    seen = min(metrics.samples_seen, MAX_SAMPLES)
    seconds = _within(download.seconds, 1e-6, elapsed_s)
    return Report(
        order=message.order,
        status=_STATUSES.get(message.status, "failed"),
        reason=printable(message.reason),
        metrics=WorkMetrics(
            seen, _within(metrics.compute_s, seen * _SAMPLE_S[0], elapsed_s), **losses
        ),
        download=Transfer(min(download.size, model_bytes), seconds) if download.size else None,
        upload=upload,
        model_tag=message.edition[:32],
    )


def _within(value: float, least: float, most: float) -> float:
    return most if math.isnan(value) else min(max(value, least), most)
