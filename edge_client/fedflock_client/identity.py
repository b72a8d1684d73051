"""A device's credential: made on its first join, and kept in its state folder."""

import hashlib
import itertools
import os
import secrets
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from pydantic import BaseModel, ValidationError

from fedflock_common.errors import InputError
from fedflock_common.io.files import try_lock, write_secret
from fedflock_common.wire.channels import DEVICE_KEY, TOKEN_KEY
from fedflock_common.wire.join_tokens import JoinToken, format_join_token, parse_join_token
from fedflock_common.wire.v1.fleet_pb2 import EnrolRequest

FORMAT = 1

Metadata = tuple[tuple[str, bytes], ...]
ReadInvite = Callable[[], JoinToken | None]
"""Asked before each attempt, since an invite's file may appear or change. None if there is none."""


class Credential(BaseModel):
    format: int = FORMAT
    ticket: str
    """The server's addresses and authority, with this device's token as the secret."""
    invite: str
    """A hash of the invite that it enrols with."""
    device: str | None = None
    """Set once the server has answered."""

    @property
    def metadata(self) -> Metadata:
        token = parse_join_token(self.ticket).secret
        return (DEVICE_KEY, (self.device or "").encode()), (TOKEN_KEY, token)

    def knows(self, invite: JoinToken) -> bool:
        return _digest(invite.secret) == self.invite


class Identity:
    """It owns the state folder until it is closed."""

    def __init__(self, folder: Path | None, name: str, read_invite: ReadInvite) -> None:
        self._name, self._read_invite = name, read_invite
        self._invite: JoinToken | None = None
        self.folder, self._lock = _take_folder(folder)

    def close(self) -> None:
        self._lock.close()

    @property
    def device(self) -> str | None:
        return self._credential.device

    @property
    def metadata(self) -> Metadata:
        return self._credential.metadata

    def recall(self) -> JoinToken | None:
        """The way to the invite's server or, with no invite, to the one joined last."""
        self._invite = invite = self._read_invite()
        if invite is None:
            kept = list(self.folder.glob("credential-*.json"))
            if not kept:
                return None
            self._load(max(kept, key=lambda path: path.stat().st_mtime))
            return parse_join_token(self._credential.ticket)
        # One file for each authority: joining a second fleet does not lose the first.
        path = self.folder / f"credential-{_digest(invite.authority)}.json"
        if path.exists():
            self._load(path)
            token = parse_join_token(self._credential.ticket).secret
            self._save(path, self._credential.model_copy(update={"ticket": _with(invite, token)}))
        else:
            self._start_anew(path, invite)
        return invite

    def enrolment(self) -> EnrolRequest:
        if self._invite is None:
            raise InputError("this device has not finished joining; give it the invite again")
        token = parse_join_token(self._credential.ticket).secret
        return EnrolRequest(secret=self._invite.secret, token=token, name=self._name)

    def enrolled(self, device: str) -> None:
        assert self._invite  # see `enrolment`
        news = {"device": device, "invite": _digest(self._invite.secret)}
        self._save(self._path, self._credential.model_copy(update=news))

    def accepted(self) -> None:
        """The invite in hand is then no newer one, and cannot undo a later revocation."""
        if self._invite and self.device:
            self.enrolled(self.device)

    def try_newer_invite(self) -> bool:
        """After a refusal. True if it has been given another invite since it was last let in."""
        if self._invite is None or self._credential.knows(self._invite):
            return False
        self._start_anew(self._path, self._invite)
        return True

    def _start_anew(self, path: Path, invite: JoinToken) -> None:
        # Saved before it is sent, so that a lost answer costs no second use of the invite.
        join_token = _with(invite, secrets.token_bytes(32))
        self._save(path, Credential(ticket=join_token, invite=_digest(invite.secret)))

    def _load(self, path: Path) -> None:
        self._path, self._credential = path, _read(path)

    def _save(self, path: Path, credential: Credential) -> None:
        text = credential.model_dump_json(indent=2).encode()
        try:
            if not path.exists() or path.read_bytes() != text:  # spare the SD card
                write_secret(path, text)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from error
        self._path, self._credential = path, credential


def kept_credential(folder: Path | None, invite: JoinToken | None) -> Credential | None:
    """For the invite's server, or the one joined last. A client may be running meanwhile."""
    name = f"credential-{_digest(invite.authority) if invite else '*'}.json"
    kept = list(folder.glob(name) if folder else _home().glob(f"device-*/{name}"))
    return _read(max(kept, key=lambda path: path.stat().st_mtime)) if kept else None


def _read(path: Path) -> Credential:
    try:
        credential = Credential.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        raise InputError(f"cannot read {path}; delete it and join with an invite") from None
    if credential.format > FORMAT:
        raise InputError(f"{path} is from a newer fedflock; upgrade this one")
    return credential


def _home() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "fedflock"


def _take_folder(named: Path | None) -> tuple[Path, ExitStack]:
    """With none named, the first that is free: several clients may share a machine."""
    for folder in [named] if named else (_home() / f"device-{n}" for n in itertools.count(1)):
        try:
            if lock := try_lock(folder):
                return folder, lock
        except OSError as error:
            raise InputError(f"cannot keep a device's state in {folder}: {error}") from error
    raise InputError(f"another client is running in {named}; give each its own --state")


def _with(invite: JoinToken, token: bytes) -> str:
    join_token = JoinToken()
    join_token.CopyFrom(invite)
    join_token.secret = token
    return format_join_token(join_token)


def _digest(value: bytes) -> str:
    return hashlib.sha256(value).hexdigest()[:16]
