import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

Loss = Literal["cross_entropy", "focal", "mse", "mae", "huber"]
REGRESSION_LOSSES = ("mse", "mae", "huber")
MAX_CONFUSION_CLASSES = 50
"""A task with more classes has no confusion matrix, since its size is their number squared."""


@dataclass(frozen=True)
class Score:
    """A model's loss and accuracy or error on held-out samples, as sums that add across devices."""

    samples: int = 0
    loss_sum: float = 0.0
    seen: tuple[int, ...] = ()
    """The number of samples in each class. Empty in regression."""
    correct: tuple[int, ...] = ()
    squared_error_sum: float | None = None
    """Set only in regression, and computed in the label's own units."""
    confusion: tuple[int, ...] = ()
    """Row by row, with a row for each true class and a column for each predicted class. It may be
    empty, or count only some of the samples, because an older device does not send it."""
    label_sum: float | None = None
    """In regression, of the standardised labels. An older device does not send it."""
    label_square_sum: float | None = None
    unclassed_correct: int | None = None
    """The right answers on devices that withhold their labels. `seen` leaves their samples out."""

    def without_classes(self) -> "Score":
        """Replace the counts by class with their total."""
        if not self.seen:
            return self
        return replace(self, seen=(), correct=(), confusion=(), unclassed_correct=sum(self.correct))

    @property
    def label_variance(self) -> float | None:
        """In regression, of the standardised labels. None if a device did not send their sums."""
        if self.label_sum is None or self.label_square_sum is None:
            return None
        mean = self.label_sum / self.samples
        return self.label_square_sum / self.samples - mean * mean

    @property
    def loss(self) -> float:
        return self.loss_sum / self.samples

    @property
    def accuracy(self) -> float | None:
        if self.unclassed_correct is not None and self.samples:
            return (sum(self.correct) + self.unclassed_correct) / self.samples
        return sum(self.correct) / sum(self.seen) if any(self.seen) else None

    @property
    def class_accuracies(self) -> list[float | None]:
        pairs = zip(self.correct, self.seen, strict=True)
        return [correct / seen if seen else None for correct, seen in pairs]

    @property
    def balanced_accuracy(self) -> float | None:
        """The mean of the accuracies of the classes that have samples, or else the accuracy."""
        known = [each for each in self.class_accuracies if each is not None]
        return fmean(known) if known else self.accuracy

    @property
    def error(self) -> float | None:
        """The root mean squared error, or None in classification."""
        total = self.squared_error_sum
        return None if total is None else math.sqrt(total / self.samples)


def merge_scores(scores: Sequence[Score]) -> Score | None:
    """Merge scores into the score of all their samples. Return None if there are no samples."""
    scores = [score for score in scores if score.samples]
    if not scores:
        return None
    errors = [each.squared_error_sum for each in scores if each.squared_error_sum is not None]
    confusions = [score.confusion for score in scores if score.confusion]
    unclassed = [each.unclassed_correct for each in scores if each.unclassed_correct is not None]
    return Score(
        samples=sum(score.samples for score in scores),
        loss_sum=sum(score.loss_sum for score in scores),
        seen=tuple(map(sum, zip(*(score.seen for score in scores), strict=True))),
        correct=tuple(map(sum, zip(*(score.correct for score in scores), strict=True))),
        squared_error_sum=sum(errors) if errors else None,
        confusion=tuple(map(sum, zip(*confusions, strict=True))),
        label_sum=_sum_if_known([score.label_sum for score in scores]),
        label_square_sum=_sum_if_known([score.label_square_sum for score in scores]),
        unclassed_correct=sum(unclassed) if unclassed else None,
    )


def _sum_if_known(values: Sequence[float | None]) -> float | None:
    return None if None in values else sum(value or 0.0 for value in values)
