"""The adaptive selector's deadline for a round, and the work that each device does by then."""

from collections.abc import Sequence

import numpy as np

from fedflock_server.selection.base import Candidate
from fedflock_server.selection.ranking import Floats, Indices
from fedflock_server.selection.work_plans import paces_and_limits

_LEAST_WORKLOADS = 0.25
_MOST_WORKLOADS = 3


class RoundTimes:
    """Predicts what each device can do by a deadline, from its speed and its overhead."""

    def __init__(
        self,
        devices: Sequence[Candidate],
        overheads_s: Floats,
        workload: float,
        cohort_size: int,
        evaluation_s: float,
    ) -> None:
        """`workload` is in samples. An overhead is what a device's round takes beyond training."""
        paces, most = paces_and_limits(devices)
        self._overheads_s, self._paces = overheads_s, paces
        # A device should train for at least as long as its transfers, or the scoring, take.
        full = np.minimum(np.maximum(workload, overheads_s / paces), most)
        usual_s = float(np.median(np.sort(overheads_s + full * paces)[:cohort_size]))
        self._most = np.minimum(np.maximum(_MOST_WORKLOADS * full, evaluation_s / paces), most)
        self._least = np.minimum(_LEAST_WORKLOADS * workload, most)
        self.needs_s = np.maximum(overheads_s + self._least * paces, max(usual_s, evaluation_s))
        """For each device, the shortest deadline under which it can take part."""

    def best_deadline_s(
        self, labels: Floats, worth: Floats, breadth: float, least_coverage: float
    ) -> float:
        """Maximize `breadth` x log(coverage) - log(deadline).

        Coverage is the geometric mean, over classes, of the share of the `worth` that is held by
        devices which can take part. They must also hold `least_coverage` of every class's samples.
        """
        order = np.argsort(self.needs_s, kind="stable")
        labels, deadlines_s = labels[order][:, labels.any(0)], self.needs_s[order]
        held = np.cumsum(labels, 0)
        covered = np.cumsum(labels * (worth[order] / labels.sum(1))[:, None], 0)
        coverage = np.log(covered / covered[-1] + 1e-3) @ (held[-1] / held[-1].sum())
        allowed = (held >= (least_coverage - 1e-9) * held[-1]).all(1)
        gains = np.where(allowed, breadth * coverage - np.log(deadlines_s), -np.inf)
        return float(deadlines_s[np.argmax(gains)])

    def samples_by(self, deadline_s: float, devices: Indices) -> Floats:
        fitting = (deadline_s - self._overheads_s[devices]) / self._paces[devices]
        samples: Floats = np.clip(fitting, self._least[devices], self._most[devices])
        return np.maximum(np.rint(samples), 1)
