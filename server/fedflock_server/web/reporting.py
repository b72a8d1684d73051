"""Writing `report.html` when a run ends."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from fedflock_common.errors import FedflockError
from fedflock_server.runtime.runtime import Runtime
from fedflock_server.web.document import write_report
from fedflock_server.web.observer import observe
from fedflock_server.web.snapshot import SNAPSHOT_KEY

log = logging.getLogger("fedflock")


@contextmanager
def reporting(runtime: Runtime) -> Iterator[None]:
    """Store the fleet's last snapshot and write the report afterwards, however the run ends."""
    # A finished run that is opened again meets no device, and keeps the snapshot that it has.
    store, unfinished, stopped = runtime.run.store, runtime.run.unfinished, "It was interrupted"
    if unfinished and store.get(SNAPSHOT_KEY):
        store.put(SNAPSHOT_KEY, b"")
    try:
        yield
    except Exception as error:
        stopped = str(error) or repr(error)
        raise
    finally:
        try:
            if unfinished:
                last = observe(runtime)
                last.stopped, last.under_way = stopped, []
                for task in last.tasks.values():
                    task.awaited = []
                store.put(SNAPSHOT_KEY, last.model_dump_json().encode())
            write_report(store.folder)
        except FedflockError as error:  # it must not hide how the run ended
            log.warning("there is no report: %s", error)
