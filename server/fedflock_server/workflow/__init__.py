"""The workflow file: what it may say, and how it is read."""

from fedflock.server.workflow.reading import load_workflow
from fedflock.server.workflow.schema import Workflow
from fedflock.server.workflow.task import Task
from fedflock.server.workflow.values import MAX_DEVICES

__all__ = ["MAX_DEVICES", "Task", "Workflow", "load_workflow"]
