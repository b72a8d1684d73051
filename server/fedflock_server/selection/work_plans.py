"""How much each chosen device trains. A task's `work_plan` overrides what its selector asks for."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np
from pydantic import Field

from fedflock_common.config.settings import Settings
from fedflock_server.selection.base import Candidate
from fedflock_server.selection.clustering import stack_histograms
from fedflock_server.selection.ranking import Floats

# A device's budget, as a multiple of a full workload. Below the minimum it gets one batch.
_MIN_WORKLOADS = 0.3
_MAX_WORKLOADS = 2.0
_MAX_EPOCHS = 3


class WorkPlan(Settings):
    """Decides how many samples each chosen device trains on. Its fields are workflow options."""

    @abstractmethod
    def plan(self, cohort: Sequence[Candidate]) -> Mapping[str, int]:
        """Samples by device. A device that is left out trains for `training.epochs`."""


class WholeEpochs(WorkPlan):
    """Work plan in which every device makes `training.epochs` passes over its own data."""

    def plan(self, cohort: Sequence[Candidate]) -> Mapping[str, int]:
        return {}


class EqualSteps(WorkPlan):
    """Work plan in which every device trains on the same number of samples."""

    samples: int = Field(300, ge=1, le=10**9)

    def plan(self, cohort: Sequence[Candidate]) -> Mapping[str, int]:
        return {device.id: self.samples for device in cohort}


class FittedWork(WorkPlan):
    """Work plan that gives each device as many samples as it can finish by a common deadline."""

    work: float = Field(0.5, gt=0, le=100)
    """A full workload, as a multiple of `epochs` passes over the mean device's samples."""
    coverage: float = Field(0.5, gt=0, le=1)
    """The deadline lets the holders of this share of every class finish a full workload."""

    def plan(self, cohort: Sequence[Candidate]) -> Mapping[str, int]:
        labels, overheads_s = label_counts(cohort), np.array([c.transfer_s for c in cohort])
        paces, most = paces_and_limits(cohort)
        full = max(1.0, self.work * float(most.mean()) / _MAX_EPOCHS)
        needs = np.minimum(full, most)
        times = overheads_s + needs * paces
        order = np.argsort(times, kind="stable")
        covered = (np.cumsum(labels[order], 0) >= self.coverage * labels.sum(0) - 1e-9).all(1)
        deadline_s = float(times[order[np.argmax(covered)]])
        budgets = np.minimum((deadline_s - overheads_s) / paces, most)
        budgets = np.where(times <= deadline_s, np.maximum(budgets, needs), budgets)
        budgets[budgets < _MIN_WORKLOADS * needs] = 0
        budgets = np.minimum(budgets, _MAX_WORKLOADS * full)
        # A device that is too slow for the deadline was still chosen, so it trains on one batch.
        return {c.id: max(1, math.ceil(n)) for c, n in zip(cohort, budgets, strict=True)}


WORK_PLANS: dict[str, type[WorkPlan]] = {
    "epochs": WholeEpochs,
    "equal": EqualSteps,
    "fitted": FittedWork,
}


def paces_and_limits(devices: Sequence[Candidate]) -> tuple[Floats, Floats]:
    """Each device's seconds for a sample, and the most samples that a round may ask of it."""
    paces = np.array([max(c.seconds_per_sample, 1e-9) for c in devices])
    return paces, np.array([_MAX_EPOCHS * c.epochs * max(c.samples, 1) for c in devices], float)


def label_counts(devices: Sequence[Candidate]) -> Floats:
    """Samples by device and class. A device that withholds its labels gets the fleet's mix."""
    counts = stack_histograms([c.labels or (0,) for c in devices])
    counts[counts.sum(1) == 0] = counts.sum(0) if counts.any() else 1
    sizes = np.array([max(c.samples, 1) for c in devices])
    scaled: Floats = counts * (sizes / counts.sum(1))[:, None]
    return scaled
