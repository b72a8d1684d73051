"""A run's folder.

`state/run.db` is authoritative. A round is committed when its row is. Its checkpoint is written
before that, and the files outside `state/` afterwards and whenever the folder is opened.
"""

import json
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedflock_common.errors import FedflockError, InputError, PeerError
from fedflock_common.io.files import try_lock, write_atomically
from fedflock_common.tensors.weights import Weights, decode, encode
from fedflock_server.state.commands import Commit
from fedflock_server.state.records import Summary, TaskSummary
from fedflock_server.state.run_state import RunState, StateChange, restore_state

FORMAT = 2
LAST_MODELS, BEST_MODELS = "models", "best-models"
"""The folders that hold each ended task's last model, and the model of its best round."""

_MIGRATIONS = [
    """CREATE TABLE run (key TEXT PRIMARY KEY, value BLOB NOT NULL);
    CREATE TABLE rounds (task TEXT, round INTEGER, record TEXT NOT NULL, UNIQUE (task, round));""",
    # Each row sets the value at one path of the state, and rows apply in order. Format 1 held the
    # whole state as one value, which becomes the row for the root.
    """CREATE TABLE state (path TEXT PRIMARY KEY, value BLOB NOT NULL);
    INSERT INTO state SELECT '', value FROM run WHERE key = 'state';
    DELETE FROM run WHERE key = 'state';""",
]
"""Item N takes a database from format N to N + 1."""


@dataclass(frozen=True)
class Checkpoint:
    """What is stored of a task's model after a round: its weights and the optimizer's state."""

    version: int
    model: bytes
    optimizer_state: Weights = field(default_factory=dict)


class Store:
    """A run's folder on disk: commits rounds atomically to SQLite, and writes the result files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.state_folder = folder / "state"
        self._checkpoints = self.state_folder / "checkpoints"
        self._exported: dict[str, int] = {}
        self._failure: Exception | None = None
        self._lock = threading.Lock()  # a `put` from another thread would commit half a round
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
        self._format: int = version
        if version == 0:  # an older format waits for the first commit, in case the run is refused
            self._migrate()

    def _migrate(self) -> None:
        for script in _MIGRATIONS[self._format :]:
            self._format += 1
            self._db.executescript(f"BEGIN; {script} PRAGMA user_version = {self._format}; COMMIT;")

    def close(self) -> None:
        self._resources.close()

    def settings(self) -> dict[str, Any] | None:
        """What the committed rounds were run with. None if there are no such rounds."""
        if self._first("SELECT 1 FROM rounds") is None:
            return None
        settings: dict[str, Any] = json.loads(self.get("settings") or b"{}")
        return settings

    def state(self) -> RunState:
        try:
            return read_state(self._db) if self.settings() else RunState()
        except (sqlite3.DatabaseError, ValueError) as error:
            raise self._damaged(str(error).splitlines()[0]) from error

    def get(self, key: str) -> bytes | None:
        value: bytes | None = self._first("SELECT value FROM run WHERE key = ?", key)
        return value

    def _first(self, query: str, *values: str) -> Any:
        try:
            with self._lock:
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

    def checkpoint(self, task: str, version: int) -> Checkpoint | None:
        if version == 0:
            return None
        model_path, optimizer_path = self._checkpoint_paths(task, version)
        has_optimizer = self.get(f"optimizer state of {task}")
        state = decode(_read_tensors(optimizer_path)) if has_optimizer else {}
        return Checkpoint(version, _read_tensors(model_path), state)

    def commit(self, commit: Commit, checkpoint: Checkpoint | None) -> None:
        """`checkpoint` is the one that `commit.round` produced."""
        record = commit.round
        line = record.model_dump_json() if record else ""
        with self._writing():
            self._migrate()
            with self._db:
                if record and checkpoint:
                    self._write_checkpoint(record.task, checkpoint)
                    row = (record.task, record.round, line)
                    self._db.execute("INSERT INTO rounds VALUES (?, ?, ?)", row)
                self._write_changes(commit.changes)
            if record:
                with (self.folder / "rounds.jsonl").open("a", encoding="utf-8") as log:
                    log.write(line + "\n")
            self._publish(commit.summary)

    def _write_checkpoint(self, task: str, checkpoint: Checkpoint) -> None:
        model_path, optimizer_path = self._checkpoint_paths(task, checkpoint.version)
        write_atomically(model_path, checkpoint.model)
        if checkpoint.optimizer_state:
            write_atomically(optimizer_path, encode(checkpoint.optimizer_state))
        row = (f"optimizer state of {task}", b"saved" if checkpoint.optimizer_state else b"")
        self._db.execute("REPLACE INTO run VALUES (?, ?)", row)

    def _write_changes(self, changes: Sequence[StateChange]) -> None:
        rows = [("".join(f"{json.dumps(key)}," for key in path), value) for path, value in changes]
        # A value replaces the rows below its path. Its own row keeps its place in the order.
        below = "DELETE FROM state WHERE path > ? AND path < ?"
        self._db.executemany(below, ((path, path + "\x7f") for path, _ in rows))
        update = "ON CONFLICT (path) DO UPDATE SET value = excluded.value"
        self._db.executemany(f"INSERT INTO state VALUES (?, ?) {update}", rows)

    def republish(self, summary: Summary) -> None:
        """Rewrite the user's files from the database, in case a crash left them behind it."""
        with self._writing():
            rows = self._db.execute("SELECT record FROM rounds ORDER BY rowid")
            log = "".join(f"{record}\n" for (record,) in rows).encode()
            write_atomically(self.folder / "rounds.jsonl", log, durable=False)
            self._publish(summary)

    def _publish(self, summary: Summary) -> None:
        current: set[Path] = set()
        for name, task in summary.tasks.items():
            current.update(self._checkpoint_paths(name, task.rounds))
            current.add(self._checkpoint_paths(name, task.best_round or task.rounds)[0])
            if task.finished_s is not None and task.rounds != self._exported.get(name, 0):
                self._export(name, task)
                self._exported[name] = task.rounds
        text = summary.model_dump_json(indent=2) + "\n"
        write_atomically(self.folder / "summary.json", text.encode(), durable=False)
        for stale in set(self._checkpoints.iterdir()) - current:
            stale.unlink()

    def _export(self, name: str, task: TaskSummary) -> None:
        for folder, version in ((LAST_MODELS, task.rounds), (BEST_MODELS, task.best_round)):
            source = self._checkpoint_paths(name, version or 0)[0]
            if folder == LAST_MODELS or source.exists():  # a run can go on without its best model
                (self.folder / folder).mkdir(exist_ok=True)
                write_atomically(self.folder / folder / f"{name}.safetensors", source.read_bytes())

    def _checkpoint_paths(self, task: str, version: int) -> tuple[Path, Path]:
        """Those of the model and of the optimizer's state."""
        # In hex, since file systems differ on which names are the same.
        model = self._checkpoints / f"{task.encode().hex()}-{version}.safetensors"
        return model, model.with_suffix(".optimizer.safetensors")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._lock:
            if self._failure:  # a later commit would refer to a round that is not there
                raise write_failure(self.folder, self._failure)
            try:
                yield
            except (OSError, sqlite3.OperationalError) as error:
                self._failure = error
                raise write_failure(self.folder, error) from error


def read_state(database: sqlite3.Connection) -> RunState:
    """From a database of any known format. Raises ValueError if the state is damaged."""
    query = "SELECT path, value FROM state ORDER BY rowid"
    if database.execute("PRAGMA user_version").fetchone()[0] == 1:
        query = "SELECT '', value FROM run WHERE key = 'state'"
    try:
        rows = database.execute(query)
        return restore_state((json.loads(f"[{path[:-1]}]"), value) for path, value in rows)
    except (LookupError, TypeError) as error:
        raise ValueError("a part of its state is missing") from error


def _read_tensors(path: Path) -> bytes:
    try:
        decode(data := path.read_bytes())
    except (OSError, PeerError) as error:
        raise InputError(f"cannot resume without {path}: {_cause(error)}") from error
    return data


def write_failure(folder: Path, error: Exception) -> FedflockError:
    return FedflockError(
        f"cannot write to {folder}: {_cause(error)}. Every committed round is safe: "
        "make room, and repeat the command to go on"
    )


def _cause(error: Exception) -> str:
    return (error.strerror if isinstance(error, OSError) else None) or str(error)
