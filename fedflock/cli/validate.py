"""`fedflock validate` checks a workflow file, and `fedflock schema` prints its JSON Schema."""

import json

from fedflock.cli.options import Seed, Set, WorkflowFile, read_workflow
from fedflock.cli.output import format_number, print_table
from fedflock_common.errors import require_server
from fedflock_common.io.text import count, printable


def validate(workflow: WorkflowFile, seed: Seed = None, set: Set = None) -> None:
    """Check a workflow file without running it."""
    settings = read_workflow(workflow, seed, set)
    rows = []
    for name, task in settings.tasks.items():
        data = task.dataset
        dataset = data if isinstance(data, str) else data.path or "(on devices)"
        target = format_number(task.target_accuracy or task.target_error, "g")
        after, selector = ", ".join(task.after) or "-", task.selector.name
        rows.append([name, after, dataset, task.model, selector, target, str(task.max_rounds)])
    print_table(["task", "after", "dataset", "model", "selector", "target", "max rounds"], rows)
    print(
        f"\n{printable(str(workflow))} is valid: {count(len(settings.tasks), 'task')}, "
        f"{count(settings.fleet.devices, 'device')}, {count(settings.cluster_count, 'cluster')}"
    )


def schema() -> None:
    """Print the workflow file's JSON Schema, for an editor."""
    require_server()
    from fedflock_server.workflow.json_schema import workflow_schema

    print(json.dumps(workflow_schema(), indent=1))
