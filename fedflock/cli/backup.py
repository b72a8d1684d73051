"""`fedflock backup` copies a run's folder."""

from pathlib import Path
from typing import Annotated

import typer

from fedflock_common.errors import require_server
from fedflock_common.io.text import count, printable


def backup(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")],
    copy: Annotated[Path, typer.Argument(metavar="COPY", help="A new or empty folder.")],
    keys: Annotated[
        Path | None, typer.Option(help="The server's --keys, to be copied along with the run.")
    ] = None,
) -> None:
    """Copy a run safely, even while it is in progress. The copy resumes with --out COPY."""
    require_server()
    from fedflock_server.jobs.backup import back_up

    print(f"{printable(str(copy))} holds {count(back_up(run, copy, keys), 'round')}")
