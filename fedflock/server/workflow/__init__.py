"""The workflow file: what it may say, and how it is read."""

from fedflock.server.workflow.reading import load_workflow
from fedflock.server.workflow.schema import MAX_DEVICES, Fleet, Simulation, Task, Workflow

__all__ = ["MAX_DEVICES", "Fleet", "Simulation", "Task", "Workflow", "load_workflow"]
