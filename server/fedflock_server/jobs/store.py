"""A run's folder.

`state/run.db` is the truth. A round commits when its row does: its checkpoint is on disk before,
and everything outside `state/` is written afterwards, and again whenever the folder is opened.
"""

import json
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fedflock_common.errors import FedflockError, InputError, PeerError
from fedflock_common.io.files import try_lock, write_atomically
from fedflock_common.tensors.weights import decode
from fedflock_server.state.commands import Commit
from fedflock_server.state.records import Summary
from fedflock_server.state.run_state import STATE_JSON, RunState

FORMAT = 1

_SCHEMA = f"""
BEGIN;
CREATE TABLE run (key TEXT PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE rounds (task TEXT, round INTEGER, record TEXT NOT NULL, UNIQUE (task, round));
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.state_folder = folder / "state"
        self._checkpoints = self.state_folder / "checkpoints"
        self._exported: dict[str, int] = {}
        self._failure: Exception | None = None
        self._turn = threading.Lock()  # a `put` from another thread would commit half a round
        try:
            with ExitStack() as opened:
                self._open(opened)
                self._resources = opened.pop_all()
        except (OSError, sqlite3.Error) as error:
            raise InputError(f"cannot keep a run in {folder}: {_cause(error)}") from error

    def _open(self, opened: ExitStack) -> None:
        lock = try_lock(self.state_folder)
        if lock is None:
            raise InputError(f"another fedflock is running in {self.folder}; choose another --out")
        opened.enter_context(closing(lock))
        self._checkpoints.mkdir(exist_ok=True)
        database = sqlite3.connect(self.state_folder / "run.db", check_same_thread=False)
        self._db = opened.enter_context(closing(database))
        version = self._db.execute("PRAGMA user_version").fetchone()[0]
        if version > FORMAT:
            raise InputError(
                f"{self.folder} has format {version}, and this fedflock reads up to {FORMAT}; "
                "upgrade fedflock"
            )
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = FULL")
        if version == 0:
            self._db.executescript(_SCHEMA)

    def close(self) -> None:
        self._resources.close()

    def settings(self) -> dict[str, Any] | None:
        """What the committed rounds were run with. None if there are no such rounds."""
        if self._first("SELECT 1 FROM rounds") is None:
            return None
        settings: dict[str, Any] = json.loads(self.get("settings") or b"{}")
        return settings

    def state(self) -> RunState:
        saved = self.get("state") if self.settings() else None
        try:
            return STATE_JSON.validate_json(saved) if saved else RunState()
        except ValidationError as error:
            raise self._damaged(error.errors()[0]["msg"]) from error

    def get(self, key: str) -> bytes | None:
        value: bytes | None = self._first("SELECT value FROM run WHERE key = ?", key)
        return value

    def _first(self, query: str, *values: str) -> Any:
        try:
            with self._turn:
                row = self._db.execute(query, values).fetchone()
        except sqlite3.DatabaseError as error:
            raise self._damaged(str(error)) from error
        return row[0] if row else None

    def _damaged(self, cause: str) -> InputError:
        return InputError(
            f"{self.state_folder / 'run.db'} is damaged ({cause}); choose another --out"
        )

    def put(self, key: str, value: bytes) -> None:
        with self._writing(), self._db:
            self._db.execute("REPLACE INTO run VALUES (?, ?)", (key, value))

    def checkpoint(self, task: str, round: int) -> bytes | None:
        if round == 0:
            return None
        path = self._checkpoint_path(task, round)
        try:
            decode(model := path.read_bytes())
        except (OSError, PeerError) as error:
            raise InputError(f"cannot resume without {path}: {_cause(error)}") from error
        return model

    def commit(self, commit: Commit, model: bytes | None) -> None:
        """`model` is the one that `commit.round` produced."""
        record = commit.round
        with self._writing():
            with self._db:
                if record and model:
                    write_atomically(self._checkpoint_path(record.task, record.round), model)
                    row = (record.task, record.round, record.model_dump_json())
                    self._db.execute("INSERT INTO rounds VALUES (?, ?, ?)", row)
                self._db.execute("REPLACE INTO run VALUES ('state', ?)", (commit.state,))
            if record:
                with (self.folder / "rounds.jsonl").open("a", encoding="utf-8") as log:
                    log.write(record.model_dump_json() + "\n")
            self._publish(commit.summary)

    def republish(self, summary: Summary) -> None:
        """Bring the user's files level with the database, wherever a crash left them."""
        with self._writing():
            rows = self._db.execute("SELECT record FROM rounds ORDER BY rowid")
            log = "".join(f"{record}\n" for (record,) in rows).encode()
            write_atomically(self.folder / "rounds.jsonl", log, durable=False)
            self._publish(summary)

    def _publish(self, summary: Summary) -> None:
        current = set()
        for name, task in summary.tasks.items():
            current.add(checkpoint := self._checkpoint_path(name, task.rounds))
            if task.finished_s is not None and task.rounds != self._exported.get(name, 0):
                (self.folder / "models").mkdir(exist_ok=True)
                export = self.folder / "models" / f"{name}.safetensors"
                write_atomically(export, checkpoint.read_bytes())
                self._exported[name] = task.rounds
        text = summary.model_dump_json(indent=2) + "\n"
        write_atomically(self.folder / "summary.json", text.encode(), durable=False)
        for stale in set(self._checkpoints.iterdir()) - current:
            stale.unlink()

    def _checkpoint_path(self, task: str, round: int) -> Path:
        # In hex, since file systems differ on which names are the same.
        return self._checkpoints / f"{task.encode().hex()}-{round}.safetensors"

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._turn:
            if self._failure:  # a later commit would refer to a round that is not there
                raise write_failure(self.folder, self._failure)
            try:
                yield
            except (OSError, sqlite3.OperationalError) as error:
                self._failure = error
                raise write_failure(self.folder, error) from error


def write_failure(folder: Path, error: Exception) -> FedflockError:
    return FedflockError(
        f"cannot write to {folder}: {_cause(error)}. Every committed round is safe: "
        "make room, and repeat the command to go on"
    )


def _cause(error: Exception) -> str:
    return (error.strerror if isinstance(error, OSError) else None) or str(error)
