"""What a device's owner decides."""

import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fedflock_client.resource_limits import ResourceLimits
from fedflock_common.wire.channels import KEEPALIVE_S


@dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    join: str | None = field(default=None, repr=False)
    """An invite. It is needed only the first time."""
    join_file: Path | None = None
    state: Path | None = None
    name: str = field(default_factory=socket.gethostname)
    server: str | None = None
    data: Mapping[str, str] = field(default_factory=dict)
    """Its own data, by task: a path, or `file.py:function`."""
    models: Sequence[str] = ()
    """The code that it may run: each `file.py:build`, or `TASK=file.py:build`."""
    data_folder: Path | None = None
    """Of the built-in datasets."""
    shard: int | None = None
    """Which of the fleet's shares it takes, from 1. By default the server deals those of a
    built-in dataset, and its own data is used whole."""
    speed: float | None = None
    """It trains no more samples a second than this."""
    threads: int | None = None
    limits: ResourceLimits = field(default_factory=ResourceLimits)
    emulated: bool = False
    """One of `fedflock run`: it has data for every task, so it must serve them all."""
    withhold_labels: bool = False
    insecure: bool = False
    keepalive_s: float = KEEPALIVE_S
