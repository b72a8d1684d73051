"""Opens the folder that holds a fleet's certificate authority, registry and operator's secret."""

import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedflock_common.errors import InputError
from fedflock_common.io.files import try_lock, write_secret
from fedflock_server.fleet.access.authority import CertificateAuthority
from fedflock_server.fleet.access.registry import FORMAT, SCHEMA, DeviceRegistry


@dataclass(frozen=True)
class FleetKeys:
    """A fleet's credentials: its certificate authority, device registry and operator's secret."""

    authority: CertificateAuthority
    registry: DeviceRegistry
    operator_secret: bytes


@contextmanager
def open_keys(folder: Path) -> Iterator[FleetKeys]:
    with ExitStack() as stack:
        try:
            keys = _open(folder, stack)
        except (OSError, sqlite3.Error) as error:
            raise InputError(f"cannot keep the fleet's keys in {folder}: {error}") from error
        yield keys


def _open(folder: Path, stack: ExitStack) -> FleetKeys:
    lock = try_lock(folder)
    if lock is None:
        raise InputError(f"another fedflock server is using the keys in {folder}")
    stack.enter_context(closing(lock))
    (path := folder / "registry.db").touch(mode=0o600)
    database = stack.enter_context(closing(sqlite3.connect(path, check_same_thread=False)))
    version = database.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT:
        raise InputError(f"{path} is from a newer fedflock (format {version}); upgrade this one")
    if version == 0:
        database.executescript(f"BEGIN; {SCHEMA} PRAGMA user_version = {FORMAT}; COMMIT;")
    if not (secret := folder / "operator.secret").exists():
        write_secret(secret, secrets.token_bytes(32))
    if len(value := secret.read_bytes()) < 16:  # an empty one would let anyone be the operator
        raise InputError(f"{secret} is cut short; delete it, and a new one will be made")
    return FleetKeys(
        CertificateAuthority(folder / "authority.pem"), DeviceRegistry(database), value
    )
