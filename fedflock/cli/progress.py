"""A run on the terminal: live bars while it goes, and a table when it ends."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from fedflock.cli.output import figure, json_logs, print_table
from fedflock_common.io.text import printable
from fedflock_server.jobs.run import Watcher
from fedflock_server.state.records import Summary
from fedflock_server.web.document import REPORT


@contextmanager
def live_view() -> Iterator[Watcher | None]:
    """In a pipe there is none: the notices are plain lines already."""
    console = Console(markup=False, highlight=False, emoji=False)
    if json_logs() or not console.is_terminal:
        yield None
        return
    with Live(console=console, transient=True) as live:
        yield lambda summary: live.update(_bars(summary))


def _bars(summary: Summary) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_row("")
    for name, task in summary.tasks.items():
        reached, target, _ = task.standing
        standing = f"{task.metric.replace('_', ' ')} {figure(reached)}"
        table.add_row(
            Text(printable(name), "bold"),
            ProgressBar(total=1, completed=task.share_done, width=24),
            f"round {task.rounds}" if task.rounds else "",
            standing + (f", target {target:g}" if target else "") if task.rounds else "",
            Text(task.status.replace("_", " "), "green" if task.status == "completed" else "dim"),
        )
    return table


def print_result(summary: Summary, out: Path) -> None:
    if json_logs():
        keys = {"summary": summary.model_dump(mode="json")}
        logging.getLogger("fedflock").info("the run is over: %s", summary.status, extra=keys)
        return
    print()
    print_table(
        ["task", "status", "rounds", "metric", "validation", "target", "test"],
        [
            [
                name,
                task.status.replace("_", " "),
                str(task.rounds),
                task.metric.replace("_", " "),
                *map(figure, task.standing),
            ]
            for name, task in summary.tasks.items()
        ],
    )
    clock = "virtual seconds" if summary.clock == "virtual" else "s"
    print(
        f"\n{summary.status.replace('_', ' ')} in {figure(summary.completion_s, '.1f')} {clock}; "
        f"{summary.bytes_up / 1e6:.1f} MB up, {summary.bytes_down / 1e6:.1f} MB down"
    )
    if summary.status == "target_missed":
        print("To go on, repeat the command with a higher max_rounds.")
    if (out / "models").is_dir():
        print(f"The models are in {printable(str(out / 'models'))}")
    if (out / REPORT).exists():
        print(f"The report is {printable(str(out / REPORT))}")
