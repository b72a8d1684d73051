"""Faults to plant in a server's process before it starts."""

import os
import signal

from fedflock_server.jobs import checkpoints
from fedflock_server.jobs.store import Store
from fedflock_server.runtime.runtime import Runtime

ROUND = 3


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_in_mid_round():
    """With one update of the second round in hand."""
    report = Runtime.report

    def report_and_die(self, dispatch, *arguments):
        report(self, dispatch, *arguments)
        if dispatch.order.round == 2:
            _die()

    Runtime.report = report_and_die


def die_between_checkpoint_and_row():
    write = checkpoints.write_atomically

    def write_and_die(path, *arguments, **options):
        write(path, *arguments, **options)
        if path.name.endswith(f"-{ROUND}.safetensors"):
            _die()

    checkpoints.write_atomically = write_and_die


def die_between_row_and_summary():
    publish = Store._publish

    def die_or_publish(self, summary):
        if summary.tasks["task"].rounds == ROUND + 1:
            _die()
        publish(self, summary)

    Store._publish = die_or_publish
