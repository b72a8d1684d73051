"""A run as its folder tells it. It takes no lock and writes nothing, so the run may be going on."""

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

from fedflock_common.errors import InputError
from fedflock_server.jobs import store
from fedflock_server.state.records import Summary
from fedflock_server.state.run_state import STATE_JSON, RunState
from fedflock_server.web import snapshot as snapshot
from fedflock_server.web.history import History
from fedflock_server.web.view import View, compose


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.history = History(path)

    def view(self) -> View:
        summary = self.summary()
        self.history.catch_up(summary)
        return compose(self.path.resolve().name, summary, self._snapshot(), self.history)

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
            raise InputError(f"{path} is damaged; repeat the run's command to mend it") from None

    def _snapshot(self) -> snapshot.FleetSnapshot:
        path = self.path / "state" / "run.db"
        if not os.access(path, os.R_OK):  # a run is shared without it
            return snapshot.FleetSnapshot()
        try:
            stored = _read(path)
            if last := stored.get(snapshot.SNAPSHOT_KEY):
                keys = json.loads(last)
                _check_format(path, keys["format"], snapshot.FORMAT)
                return snapshot.FleetSnapshot.model_validate(keys)
            state = STATE_JSON.validate_json(stored["state"]) if "state" in stored else RunState()
            return snapshot.snapshot_of(json.loads(stored["settings"]), state, {})
        except (sqlite3.Error, ValueError, KeyError) as error:
            raise InputError(f"{path} is damaged: {str(error).splitlines()[0]}") from None


def _read(path: Path) -> dict[str, bytes]:
    # With no log beside it nobody is writing, and SQLite must not start one: it may lack the right.
    mode = "mode=ro" if path.with_name(f"{path.name}-wal").exists() else "immutable=1"
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?{mode}", uri=True)) as database:
        _check_format(path, database.execute("PRAGMA user_version").fetchone()[0], store.FORMAT)
        query = "SELECT key, value FROM run WHERE key IN ('settings', 'state', ?)"
        return dict(database.execute(query, (snapshot.SNAPSHOT_KEY,)))


def _check_format(path: Path, found: int, known: int) -> None:
    if found > known:
        raise InputError(
            f"{path} has format {found}, and this fedflock reads up to {known}; upgrade fedflock"
        )
