"""A server that stops while calls are open."""

import asyncio

from tests.server.rpc.harness import workflow
from tests.server.rpc.manual_device import Puppet


async def test_no_call_is_left_for_the_event_loop_to_cancel(field):
    """gRPC would print a traceback for each."""
    await field.serve(workflow(devices=20))
    for number in range(10):
        await Puppet.joined(field, f"pi-{number}")
    assert len(asyncio.all_tasks()) > 10

    await field.close()
    assert asyncio.all_tasks() == {asyncio.current_task()}
