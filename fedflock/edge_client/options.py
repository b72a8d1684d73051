"""What a device's owner decides."""

import socket
from dataclasses import dataclass, field
from pathlib import Path

from fedflock.common.channels import KEEPALIVE_S


@dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    join: str | None = field(default=None, repr=False)
    """An invite. It is needed only the first time."""
    join_file: Path | None = None
    state: Path | None = None
    name: str = field(default_factory=socket.gethostname)
    server: str | None = None
    data_folder: Path | None = None
    """Of the built-in datasets."""
    shard: int | None = None
    """Which share of a built-in dataset it takes, from 1. By default the server deals them."""
    speed: float | None = None
    """It trains no more samples a second than this."""
    threads: int | None = None
    withhold_labels: bool = False
    insecure: bool = False
    keepalive_s: float = KEEPALIVE_S
