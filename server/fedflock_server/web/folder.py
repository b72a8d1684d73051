"""Reading a run's folder. It takes no lock and writes nothing, so the run may be in progress."""

import json
import os
import sqlite3
from pathlib import Path

from fedflock_common.errors import InputError
from fedflock_common.io.database import reading
from fedflock_server.jobs.database import DATABASE, checked_format, read_state
from fedflock_server.state.records import Summary
from fedflock_server.web import snapshot
from fedflock_server.web.history import RoundHistory
from fedflock_server.web.view import PageView, build_view


class RunFolder:
    """Read-only access to a run's output folder, for the report and `fedflock status`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.history = RoundHistory(path)

    def view(self) -> PageView:
        summary = self.summary()
        self.history.catch_up(summary)
        return build_view(self.path.resolve().name, summary, self._snapshot(), self.history)

    def summary(self) -> Summary:
        path = self.path / "summary.json"
        try:
            keys = json.loads(path.read_bytes())
            _check_format(path, keys["format"], Summary.model_fields["format"].default)
            return Summary.model_validate(keys)
        except OSError as error:
            raise InputError(
                f"{self.path} is no run's folder: cannot read summary.json ({error.strerror})"
            ) from None
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged; repeat the run's command to rewrite it") from None

    def _snapshot(self) -> snapshot.FleetSnapshot:
        path = self.path / DATABASE
        if not os.access(path, os.R_OK):  # results are often shared without `state/`
            return snapshot.FleetSnapshot()
        try:
            with reading(path) as db:
                checked_format(db, path)
                query = "SELECT key, value FROM run WHERE key IN ('settings', ?)"
                stored = dict(db.execute(query, (snapshot.SNAPSHOT_KEY,)))
                if not (last := stored.get(snapshot.SNAPSHOT_KEY)):
                    settings = json.loads(stored["settings"])
                    return snapshot.snapshot_of(settings, read_state(db), {})
            keys = json.loads(last)
            _check_format(path, keys["format"], snapshot.FORMAT)
            return snapshot.FleetSnapshot.model_validate(keys)
        except (sqlite3.Error, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged: {str(error).splitlines()[0]}") from None


def _check_format(path: Path, found: int, known: int) -> None:
    if found > known:
        raise InputError(
            f"{path} has format {found}, and this fedflock reads up to {known}; upgrade fedflock"
        )
