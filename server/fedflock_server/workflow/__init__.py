"""The workflow file: what it may say, and how it is read."""

from fedflock_server.workflow.reading import load_workflow
from fedflock_server.workflow.schema import Workflow
from fedflock_server.workflow.task import Task
from fedflock_server.workflow.values import MAX_DEVICES

__all__ = ["MAX_DEVICES", "Task", "Workflow", "load_workflow"]
