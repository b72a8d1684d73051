"""A fault in the server's own code reaches the operator's terminal as an error."""

import pytest

from fedflock_server.rpc.fleet_service import FleetService
from fedflock_server.rpc.transfers import ModelTransfers
from tests.server.rpc.harness import workflow

pytestmark = pytest.mark.slow


def fail(*_):
    raise KeyError("a fault")


def break_reports():
    FleetService._take_report = fail


def break_uploads():
    ModelTransfers.upload = fail


@pytest.mark.parametrize("fault", [break_reports, break_uploads])
def test_an_exception_in_a_handler_is_printed_with_its_traceback(terminals, fault):
    terminals.workflow(workflow(selector="fedmix"))
    server = terminals.server(before=fault)
    terminals.client("pi")
    server.says("KeyError: 'a fault'")
    assert "\nerror: " in server.output and "in fail" in server.output
