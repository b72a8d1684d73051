"""Reading a run's folder. It takes no lock and writes nothing, so the run may be in progress."""

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

from fedflock_common.errors import InputError
from fedflock_server.jobs import store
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
        path = self.path / "state" / "run.db"
        if not os.access(path, os.R_OK):  # results are often shared without `state/`
            return snapshot.FleetSnapshot()
        # With no WAL file nobody is writing, and SQLite must not create one: it may lack the right.
        mode = "mode=ro" if path.with_name(f"{path.name}-wal").exists() else "immutable=1"
        try:
            with closing(sqlite3.connect(f"{path.resolve().as_uri()}?{mode}", uri=True)) as db:
                _check_format(path, db.execute("PRAGMA user_version").fetchone()[0], store.FORMAT)
                query = "SELECT key, value FROM run WHERE key IN ('settings', ?)"
                stored = dict(db.execute(query, (snapshot.SNAPSHOT_KEY,)))
                if not (last := stored.get(snapshot.SNAPSHOT_KEY)):
                    settings = json.loads(stored["settings"])
                    return snapshot.snapshot_of(settings, store.read_state(db), {})
            keys = json.loads(last)
            _check_format(path, keys["format"], snapshot.FORMAT)
            return snapshot.FleetSnapshot.model_validate(keys)
        except (sqlite3.Error, ValueError, KeyError) as error:
            raise InputError(f"{path} is damaged: {str(error).splitlines()[0]}") from None


def _check_format(path: Path, found: int, known: int) -> None:
    if found > known:
        raise InputError(
            f"{path} has format {found}, and this fedflock reads up to {known}; upgrade fedflock"
        )
