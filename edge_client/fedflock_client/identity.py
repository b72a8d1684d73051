"""A device's credential, which is created when it first joins and saved in its state folder."""

import hashlib
import itertools
import os
import secrets
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from fedflock_common.errors import InputError
from fedflock_common.io.files import try_lock, write_secret
from fedflock_common.wire.channels import DEVICE_KEY, JOB_KEY, TOKEN_KEY
from fedflock_common.wire.join_tokens import JoinToken, format_join_token, parse_join_token
from fedflock_common.wire.v1.fleet_pb2 import EnrolRequest

FORMAT = 1

Metadata = tuple[tuple[str, bytes], ...]
ReadInvite = Callable[[], JoinToken | None]
"""Returns the invite or None. It is called on each attempt, since an invite file may change."""


class Credential(BaseModel):
    """The saved JSON record with which a device authenticates to one server."""

    format: int = FORMAT
    ticket: str
    """A join token with the server's addresses and authority, and the device's own secret."""
    invite: str
    """A hash of the invite that the device enrols with."""
    device: str | None = None
    """The id that the server assigned. It is None until enrolment succeeds."""
    server: str | None = None
    """The address last given with --server."""

    @property
    def metadata(self) -> Metadata:
        token = parse_join_token(self.ticket).secret
        return (DEVICE_KEY, (self.device or "").encode()), (TOKEN_KEY, token)

    def was_issued_for(self, invite: JoinToken) -> bool:
        return _digest(invite.secret) == self.invite


class Identity:
    """Creates, loads and saves a device's credentials, and locks their folder until closed."""

    def __init__(self, folder: Path | None, name: str, read_invite: ReadInvite) -> None:
        self._name, self._read_invite = name, read_invite
        self._invite: JoinToken | None = None
        self.folder, self._lock = _lock_state_folder(folder)

    def close(self) -> None:
        self._lock.close()

    def load_join_token(self) -> JoinToken | None:
        """Load the credential for the invite's server, or the last one joined; return its token."""
        self._invite = invite = self._read_invite()
        if invite is None:
            path = max(self.folder.glob("credential-*.json"), key=os.path.getmtime, default=None)
            if path is None:
                return None
            self._path, self.credential = path, _read(path)
            return parse_join_token(self.credential.ticket)
        # There is one file per authority, so joining a second fleet keeps the first credential.
        path = self.folder / f"credential-{_digest(invite.authority)}.json"
        if path.exists():
            saved = _read(path)
            refreshed = _with_secret(invite, parse_join_token(saved.ticket).secret)
            self._save(path, saved.model_copy(update={"ticket": refreshed}))
        else:
            self._create_credential(path, invite)
        return invite

    def enrol_request(self) -> EnrolRequest:
        if self._invite is None:
            raise InputError("this device has not finished joining; give it the invite again")
        token = parse_join_token(self.credential.ticket).secret
        return EnrolRequest(secret=self._invite.secret, token=token, name=self._name)

    def save_enrolment(self, device: str) -> None:
        assert self._invite  # `enrol_request` has checked this
        changes = {"device": device, "invite": _digest(self._invite.secret)}
        self._save(self._path, self.credential.model_copy(update=changes))

    def remember_server(self, address: str) -> None:
        self._save(self._path, self.credential.model_copy(update={"server": address}))

    def mark_invite_used(self) -> None:
        """Mark the current invite as used, so that it cannot undo a later revocation."""
        if self._invite and self.credential.device:
            self._reread_invite()
            self.save_enrolment(self.credential.device)

    def try_newer_invite(self) -> bool:
        """After a refusal, prepare to enrol again. Return False if there is no unused invite."""
        if self.credential.device is None:  # a revoked device must not find its own way back
            self._reread_invite()
        if self._invite is None or self.credential.was_issued_for(self._invite):
            return False
        server = self.credential.server
        self._create_credential(self._path, self._invite)
        if server:
            self.remember_server(server)
        return True

    def _reread_invite(self) -> None:
        """A server that starts while the device connects to it replaces the invite's file."""
        with suppress(InputError):  # `load_join_token` reports it at the next attempt
            invite = self._read_invite()
            if invite and self._invite and invite.authority == self._invite.authority:
                self._invite = invite

    def _create_credential(self, path: Path, invite: JoinToken) -> None:
        # The token is saved before it is sent, so a lost reply does not use the invite twice.
        join_token = _with_secret(invite, secrets.token_bytes(32))
        self._save(path, Credential(ticket=join_token, invite=_digest(invite.secret)))

    def _save(self, path: Path, credential: Credential) -> None:
        text = credential.model_dump_json(indent=2).encode()
        try:
            if not path.exists() or path.read_bytes() != text:  # avoid wear on the SD card
                write_secret(path, text)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from error
        self._path, self.credential = path, credential


class JobCredential(Credential):
    """A credential whose calls name a job."""

    job: int

    @property
    def metadata(self) -> Metadata:
        return *super().metadata, (JOB_KEY, str(self.job).encode())


class JobIdentity(Identity):
    """The identity in a job's process. Its parent holds the folder's lock, and does all writing."""

    def __init__(self, folder: Path, credential: JobCredential) -> None:
        self.folder, self.credential, self._invite = folder, credential, None

    def load_join_token(self) -> JoinToken:
        return parse_join_token(self.credential.ticket)

    def remember_server(self, address: str) -> None:
        pass


def find_credential(folder: Path | None, invite: JoinToken | None) -> Credential | None:
    """Read the credential for the invite's server, or the newest one, without taking the lock."""
    name = f"credential-{_digest(invite.authority) if invite else '*'}.json"
    files = folder.glob(name) if folder else default_state_root().glob(f"device-*/{name}")
    path = max(files, key=os.path.getmtime, default=None)
    return _read(path) if path else None


def _read(path: Path) -> Credential:
    try:
        credential = Credential.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        raise InputError(f"cannot read {path}; delete it and join with an invite") from None
    if credential.format > FORMAT:
        raise InputError(f"{path} is from a newer fedflock; upgrade this one")
    return credential


def default_state_root() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "fedflock"


def _lock_state_folder(named: Path | None) -> tuple[Path, ExitStack]:
    """Lock the named folder, or else the first free default one, as clients may share a machine."""
    defaults = (default_state_root() / f"device-{n}" for n in itertools.count(1))
    for folder in [named] if named else defaults:
        try:
            if lock := try_lock(folder):
                return folder, lock
        except OSError as error:
            raise InputError(f"cannot keep a device's state in {folder}: {error}") from error
    raise InputError(f"another client is running in {named}; give each its own --state")


def _with_secret(invite: JoinToken, token: bytes) -> str:
    join_token = JoinToken()
    join_token.CopyFrom(invite)
    join_token.secret = token
    return format_join_token(join_token)


def _digest(value: bytes) -> str:
    return hashlib.sha256(value).hexdigest()[:16]
