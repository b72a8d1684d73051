"""`fedflock client`: be a device."""

import logging
import socket
from pathlib import Path
from typing import Annotated

import typer

from fedflock.cli.options import Keepalive
from fedflock.common.errors import InputError

log = logging.getLogger("fedflock")

Join = Annotated[
    str | None,
    typer.Option(metavar="INVITE", envvar="FEDFLOCK_JOIN", help="From `fedflock invite`."),
]
JoinFile = Annotated[Path | None, typer.Option(help="A file that holds the invite.")]
Server = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Dial this, not the invite's addresses.")
]
State = Annotated[Path | None, typer.Option(help="Where the device keeps its credential.")]


def client(
    join: Join = None,
    join_file: JoinFile = None,
    state: State = None,
    data: Annotated[
        Path | None, typer.Option(help="Where built-in datasets are, or are downloaded to.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="By default, the host's name.")] = None,
    server: Server = None,
    shard: Annotated[
        int | None, typer.Option(min=1, help="Which share of a built-in dataset to take.")
    ] = None,
    speed: Annotated[
        float | None, typer.Option(min=0.01, help="Train at most this many samples a second.")
    ] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, max=1024, help="By default, one for each usable core.")
    ] = None,
    withhold_labels: Annotated[
        bool, typer.Option("--withhold-labels", help="Keep the label histogram private.")
    ] = False,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Accept an invite to a server without TLS.")
    ] = False,
    keepalive: Keepalive = 20,
) -> None:
    """Join a server, and train for it until its run is over."""
    from fedflock.cli.stopping import until_stopped
    from fedflock.edge_client.device import run_device
    from fedflock.edge_client.options import DeviceOptions

    if data and not data.is_dir() and "=" in str(data):
        raise InputError("--data takes the folder of the built-in datasets")
    options = DeviceOptions(
        join=join,
        join_file=join_file,
        state=state,
        name=name or socket.gethostname(),
        server=server,
        data_folder=data,
        shard=shard,
        speed=speed,
        threads=threads,
        withhold_labels=withhold_labels,
        insecure=insecure,
        keepalive_s=keepalive,
    )
    try:
        log.info("the run is over: %s", until_stopped(run_device(options)).replace("_", " "))
    except KeyboardInterrupt:
        log.info("stopped")
