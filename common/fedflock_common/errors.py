"""Errors that are shown to the user. Each message gives the cause and, if possible, the fix."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from fedflock_common.systems import unsupported_reason


class FedflockError(Exception):
    """Base class of errors that stop a run. The command exits with status 1."""


class InputError(FedflockError):
    """The user's command, workflow or data is wrong. The command exits with status 2."""


class PeerError(FedflockError):
    """The server or device at the other end sent data that cannot be used."""


def require_supported_system() -> None:
    if reason := unsupported_reason():
        raise FedflockError(reason)


def require_extra(extra: str, *modules: str) -> None:
    """Fail with the install command unless every one of `modules` can be imported."""
    for module in modules:
        if find_spec(module) is None:
            raise InputError(
                f"this needs {module}: in your clone of fedflock, run pip install '.[{extra}]'"
            )


def require_server() -> None:
    require_extra("server", "scipy", "grpc_health", "sb3_contrib")
    require_extra("server", "aiohttp", "plotly", "prometheus_client")


@contextmanager
def naming_task(task: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{task}: {error}") from error
