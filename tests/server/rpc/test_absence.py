"""Devices that restart, or that are away when the run ends."""

import asyncio

import pytest

from fedflock_common.wire.join_tokens import format_join_token
from tests.damage import DAMAGES
from tests.server.rpc.harness import ScriptedWorker, outcomes, until, workflow

pytestmark = pytest.mark.slow


async def stop(field, name, device):
    device.task.cancel()
    await asyncio.gather(device.task, return_exceptions=True)
    await until(lambda: not field.connected(name))


async def test_a_device_that_restarts_twice_in_a_round_is_named_and_not_waited_for(field):
    await field.serve(workflow(devices=2, max_rounds=3, deadline_s=600))
    steady = field.device("steady", ScriptedWorker(free_rounds=2))
    for _ in range(2):
        device = field.device("pi", ScriptedWorker(free_rounds=0))
        await until(lambda device=device: device.worker.received)
        await stop(field, "pi", device)
    device = field.device("pi")
    await until(lambda: field.connected("pi"))
    steady.worker.release()
    assert outcomes((await field.finish())[0]) == {"pi": "lost", "steady": "accepted"}
    warnings = field.server.ended.result().warnings
    assert [each.device for each in warnings if each.kind == "crash_loop"] == ["pi"]


async def leave_before_the_end(field):
    await field.serve(workflow(devices=2, deadline_s=0.3))
    field.device("steady")
    device = field.device("pi", ScriptedWorker(free_rounds=0))
    await until(lambda: device.worker.received)
    await stop(field, "pi", device)
    await field.finish()


async def test_a_device_that_returns_just_after_the_end_is_told(field):
    await leave_before_the_end(field)
    finishing = asyncio.create_task(field.server.finish())
    assert not (await asyncio.wait([finishing], timeout=0.3))[0]
    assert await field.device("pi").task == "completed"
    await finishing


async def test_a_device_whose_server_has_gone_gives_up_and_says_why(field):
    await leave_before_the_end(field)
    await field.close()
    newcomer = field.device("new", give_up_after_s=0.01)
    reason = await field.device("pi", give_up_after_s=0.3).refusal()
    assert "gave up" in reason and "run may have ended while this device was away" in reason
    assert not newcomer.task.done()  # it may have been started before its server


async def test_a_damaged_credential_is_named_and_a_missing_one_is_replaced(field):
    await field.serve(workflow(devices=2))
    device = field.device("pi")
    await until(lambda: field.connected("pi"))
    await stop(field, "pi", device)
    (path,) = (field.folder / "state-pi").glob("credential-*")
    intact, invite = path.read_bytes(), format_join_token(field.invite)
    for name, damage in DAMAGES.items():
        for join in (None, invite):
            path.write_bytes(intact)
            damage(path)
            device = field.device("pi", join=join)
            if name != "missing":
                assert f"cannot read {path}; delete it" in await device.refusal()
            elif not join:
                assert "has not joined a fleet yet" in await device.refusal()
            else:
                await until(lambda: field.connected("pi-2"))
                await stop(field, "pi-2", device)
