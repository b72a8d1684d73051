"""What a run tells its user: `summary.json`, and the lines of `rounds.jsonl`."""

from typing import Literal

from pydantic import BaseModel

RunStatus = Literal["running", "completed", "target_missed", "failed"]
TaskStatus = Literal["waiting", "running", "completed", "target_missed", "blocked", "failed"]
Outcome = Literal["accepted", "late", "lost", "failed", "rejected", "surplus"]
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
    loss: float | None
    compute_s: float | None
    download_s: float | None
    upload_s: float | None
    bytes_down: int
    bytes_up: int
    started_s: float
    finished_s: float


class RoundRecord(BaseModel):
    task: str
    round: int
    cluster: int
    started_s: float
    finished_s: float
    validation_accuracy: float
    validation_loss: float
    test_accuracy: float | None
    probed: int
    devices: list[DeviceRecord]
    notes: dict[str, float]
    """The selector's own figures."""


class TaskSummary(BaseModel):
    status: TaskStatus
    rounds: int
    started_s: float | None
    finished_s: float | None
    validation_accuracy: float | None
    test_accuracy: float | None
    target_accuracy: float | None
    max_rounds: int
    cluster: int | None
    assigned_by: str | None


class Summary(BaseModel):
    """Times count from the first round's planning, and leave out spells with no server running."""

    format: int = 1
    status: RunStatus
    clock: Clock
    completion_s: float | None
    bytes_up: int
    bytes_down: int
    tasks: dict[str, TaskSummary]
