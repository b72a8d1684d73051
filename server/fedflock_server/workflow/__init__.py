"""The schema of the workflow file, and the code that reads and validates it."""

from fedflock_server.workflow.reading import load_workflow
from fedflock_server.workflow.schema import Workflow
from fedflock_server.workflow.task import Task
from fedflock_server.workflow.values import MAX_DEVICES

__all__ = ["MAX_DEVICES", "Task", "Workflow", "load_workflow"]
