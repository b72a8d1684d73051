"""What a run tells its user: `summary.json`, and the lines of `rounds.jsonl`."""

from typing import Any, Literal

from pydantic import BaseModel

from fedflock_common.models.score import Score

RunStatus = Literal["running", "completed", "target_missed", "failed"]
TaskStatus = Literal["waiting", "running", "completed", "target_missed", "blocked", "failed"]
Outcome = Literal["accepted", "late", "lost", "failed", "rejected", "declined", "surplus"]
"""Late: alive at its deadline. Lost: silent. Surplus: the round had enough without it."""
Clock = Literal["wall", "virtual"]


class DeviceRecord(BaseModel):
    id: str
    outcome: Outcome
    reason: str
    """Why it was chosen."""
    problem: str | None = None
    """Why it failed or was rejected."""
    samples: int
    setting: int
    """Which of the task's training settings it drew, from 0."""
    codec: str = "none"
    loss: float | None
    compute_s: float | None
    download_s: float | None
    upload_s: float | None
    bytes_down: int
    bytes_up: int
    started_s: float
    finished_s: float


class ModelScores(BaseModel):
    """A model's scores. Regression has an error (the root mean square) and no accuracy."""

    validation_accuracy: float | None = None
    validation_balanced_accuracy: float | None = None
    validation_error: float | None = None
    validation_loss: float | None = None
    validation_samples: int | None = None
    test_accuracy: float | None = None
    test_balanced_accuracy: float | None = None
    test_error: float | None = None
    test_loss: float | None = None
    test_samples: int | None = None


def figures(validation: Score | None, test: Score | None) -> dict[str, Any]:
    return {
        f"{part}_{name}": getattr(score, name)
        for part, score in (("validation", validation), ("test", test))
        for name in ("accuracy", "balanced_accuracy", "error", "loss", "samples")
        if score
    }


class RoundRecord(ModelScores):
    task: str
    round: int
    cluster: int
    started_s: float
    finished_s: float
    probed: int
    devices: list[DeviceRecord]
    notes: dict[str, float]
    """The selector's own figures."""


class TaskSummary(ModelScores):
    status: TaskStatus
    rounds: int
    started_s: float | None
    finished_s: float | None
    metric: Literal["accuracy", "balanced_accuracy", "error"] = "accuracy"
    """What its target refers to."""
    target_accuracy: float | None
    target_error: float | None = None
    max_rounds: int
    cluster: int | None
    assigned_by: str | None

    @property
    def standing(self) -> tuple[float | None, float | None, float | None]:
        """Validation, target and test, each by `metric`."""
        validation, test = (
            getattr(self, f"{part}_{self.metric}") for part in ("validation", "test")
        )
        return validation, self.target_error or self.target_accuracy, test

    @property
    def share_done(self) -> float:
        """Towards its target or its last round, whichever is nearer."""
        reached, target, _ = self.standing
        of_target = reached / target if reached and target else 0
        of_target = 1 / of_target if of_target and self.metric == "error" else of_target
        return min(1, max(of_target, self.rounds / self.max_rounds))


class Summary(BaseModel):
    """Times count from the first round's planning, and leave out spells with no server running."""

    format: int = 1
    status: RunStatus
    clock: Clock
    completion_s: float | None
    bytes_up: int
    bytes_down: int
    tasks: dict[str, TaskSummary]
