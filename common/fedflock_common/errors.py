"""The errors that reach a person. Each message names the cause and, where it can, the cure."""

from importlib.util import find_spec


class FedflockError(Exception):
    """The run cannot go on. The command exits with status 1."""


class InputError(FedflockError):
    """The user's command, workflow or data is wrong. The command exits with status 2."""


class PeerError(FedflockError):
    """The other end sent something that cannot be used."""


def require_extra(extra: str, *modules: str) -> None:
    """Fail with the install command unless every one of `modules` can be imported."""
    for module in modules:
        if find_spec(module) is None:
            raise InputError(f"this needs {module}: run pip install 'fedflock[{extra}]'")


def require_server() -> None:
    require_extra("server", "scipy", "cryptography", "grpc_health", "sb3_contrib")
    require_extra("server", "aiohttp", "plotly", "prometheus_client")
