"""The workflow file: what it may say, and how it is read."""

from fedflock.server.workflow.reading import load_workflow
from fedflock.server.workflow.schema import Fleet, Simulation, Workflow
from fedflock.server.workflow.task import Task
from fedflock.server.workflow.values import MAX_DEVICES

__all__ = ["MAX_DEVICES", "Fleet", "Simulation", "Task", "Workflow", "load_workflow"]
