"""What `fedflock status --json` prints: `summary.json`, and more. Its keys are kept for good."""

from typing import Literal

from pydantic import BaseModel

from fedflock_server.state.records import Summary, TaskSummary

DeviceState = Literal["idle", "downloading", "computing", "uploading", "resting", "silent", "away"]
"""Resting: after failures, or after it declined work. Silent: connected, but given up as frozen."""
Tone = Literal["good", "plain", "warning", "bad"]


class Finding(BaseModel):
    """A part of the diagnosis. `topic` is for programs, and the wording may change."""

    topic: Literal["progress", "finish", "holdup", "time", "unused", "classes"]
    tone: Tone = "plain"
    headline: str
    detail: str = ""


class TaskState(TaskSummary):
    remaining_s: float | None
    """An estimate, which includes the wait for its parents and for a cluster."""


class DeviceStatus(BaseModel):
    id: str
    state: DeviceState | None = None
    cluster: int | None = None
    samples_per_second: float | None = None
    uplink_bits_per_second: float | None = None
    downlink_bits_per_second: float | None = None
    temperature_c: float | None = None
    silent_s: float | None = None
    rounds: int = 0
    """That it was chosen for."""
    rounds_missed: int = 0
    """Of those, the ones in which its update did not count."""
    rounds_ended: int = 0
    """In which it was the last to finish."""
    why: str = ""
    """Why the last selection took it, or left it out."""


class Status(Summary):
    tasks: dict[str, TaskState]  # type: ignore[assignment]
    live: bool
    """Whether a running server gave it, rather than its folder."""
    page: str | None
    elapsed_s: float
    remaining_s: float | None
    diagnosis: list[Finding]
    devices: list[DeviceStatus]
