import asyncio
import inspect
import logging

import pytest

from tests.server.rpc.harness import Field


@pytest.fixture
def field(tmp_path, caplog):
    caplog.set_level(logging.INFO, "fedflock")
    yield Field(tmp_path)
    # These would reach a user as tracebacks.
    errors = [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
    assert not [record for record in errors if not is_from_an_earlier_test(record)]


def is_from_an_earlier_test(record):
    """gRPC has one queue for a process, so a late event for a closed loop reaches a later one."""
    error = record.exc_info and record.exc_info[1]
    return "PollerCompletionQueue" in record.getMessage() and str(error) == "Event loop is closed"


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """An `async def` test takes `field`, and gets an event loop of its own."""
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}

    async def run():
        try:
            await test(**arguments)
        finally:
            await arguments["field"].close()

    asyncio.run(run())
    return True
