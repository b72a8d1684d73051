"""`fedflock validate` checks a workflow file, and `fedflock schema` lets an editor do so."""

import json

from fedflock.cli.options import Seed, Set, WorkflowFile, read_workflow
from fedflock.cli.output import figure, print_table
from fedflock_common.errors import require_server
from fedflock_common.io.text import count, printable


def validate(workflow: WorkflowFile, seed: Seed = None, set: Set = None) -> None:
    """Check a workflow file without running it."""
    settings = read_workflow(workflow, seed, set)
    print_table(
        ["task", "after", "dataset", "model", "selector", "target", "max rounds"],
        [
            [
                name,
                ", ".join(task.after) or "-",
                task.dataset
                if isinstance(task.dataset, str)
                else task.dataset.path or "(on devices)",
                task.model,
                task.selector.name,
                figure(task.target_accuracy or task.target_error, "g"),
                str(task.max_rounds),
            ]
            for name, task in settings.tasks.items()
        ],
    )
    print(
        f"\n{printable(str(workflow))} is valid: {count(len(settings.tasks), 'task')}, "
        f"{count(settings.fleet.devices, 'device')}, {count(settings.cluster_count, 'cluster')}"
    )


def schema() -> None:
    """Print the workflow file's JSON Schema, for an editor."""
    require_server()
    from fedflock_server.workflow.json_schema import workflow_schema

    print(json.dumps(workflow_schema(), indent=1))
