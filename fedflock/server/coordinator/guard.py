"""A selector may be a user's own code: its mistakes must name it, and not look like ours."""

import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from fedflock.common.errors import FedflockError


@contextmanager
def guarded(task: str, selector: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = "" if frame.filename == __file__ else f" at {frame.filename}:{frame.lineno}"
        raise FedflockError(
            f"{task}: selector {selector} failed{place}: {type(error).__name__}: {error}"
        ) from error


def check_offered(named: Collection[str], offered: Collection[str], at_least: int = 0) -> None:
    if len(named) < at_least:
        raise ValueError("it chose no device")
    if strangers := [id for id in named if id not in offered]:
        raise ValueError(f"it named {strangers[0]!r}, which is not among this round's candidates")
