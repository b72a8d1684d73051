"""Links that idle, crawl, fall silent and break."""

import asyncio
from contextlib import closing, suppress

import pytest

from fedflock_common.wire import transfer
from fedflock_common.wire.v1.fleet_pb2 import DownloadRequest, UploadHeader, UploadRequest
from fedflock_server.rpc import transfers
from tests.processes import PATIENCE_S
from tests.server.rpc.harness import (
    LARGE,
    MEDIUM,
    ScriptedWorker,
    assert_moved,
    channel,
    outcomes,
    until,
    workflow,
)
from tests.server.rpc.manual_device import Puppet

pytestmark = pytest.mark.slow

FAST = "10Gbit"


def crossed(device, direction):
    return getattr(device.relay, f"bytes_{direction}")


async def test_an_idle_device_keeps_its_connection_and_its_nat_entry(field):
    await field.serve(workflow(devices=2))
    idle = field.device("idle", link=FAST, idle_timeout_s=4, keepalive_s=1)
    await until(lambda: field.connected("idle"))
    for _ in range(6):  # pings; by default a server hangs up on the third early one
        seen = idle.relay.bytes_down
        await until(lambda seen=seen: idle.relay.bytes_down > seen)
        await asyncio.sleep(0.2)
    field.device("other")

    (round,) = await field.finish()
    assert outcomes(round) == {"idle": "accepted", "other": "accepted"}
    assert idle.relay.connections == 1


async def test_an_update_counts_though_the_path_forgot_the_flow_in_training(field):
    await field.serve(workflow(deadline_s=60), keepalive_s=1.5)
    device = field.device("pi", ScriptedWorker(free_rounds=0), link=FAST, idle_timeout_s=1)
    await until(lambda: device.worker.received)
    await asyncio.sleep(3)
    device.worker.release()

    (round,) = await field.finish()
    assert outcomes(round) == {"pi": "accepted"}
    assert device.relay.connections > 1
    assert len(device.worker.received) == 1


async def test_an_upload_at_64_kbit_outlasts_every_liveness_timeout(field):
    await field.serve(workflow(model="lenet"), keepalive_s=4)
    device = field.device("pi", link={"uplink": "64kbit"})

    (round,) = await field.finish()
    assert outcomes(round) == {"pi": "accepted"}
    assert round["devices"][0]["upload_s"] > 10  # the deadline, and 2.5 keepalives
    assert (device.relay.connections, len(device.worker.received)) == (1, 1)


@pytest.mark.parametrize("direction", ["down", "up"])
@pytest.mark.timeout(55)  # without our keepalive options, gRPC would notice only after a minute
async def test_both_ends_notice_a_black_hole_in_mid_transfer(field, caplog, direction):
    await field.serve(workflow(**MEDIUM, deadline_s=60), keepalive_s=1)
    device = field.device("pi", link={f"{direction}link": "2Mbit"})
    await until(lambda: crossed(device, direction) > 100_000)

    device.relay.black_hole(True)
    await until(lambda: not field.connected("pi") and "waiting for the server" in caplog.text)

    device.relay.set_channel(channel(FAST))
    device.relay.black_hole(False)
    (round,) = await field.finish()
    assert outcomes(round) == {"pi": "accepted"}
    assert len(device.worker.received) == 1


async def test_a_link_cut_while_waiting(field, caplog):
    await field.serve(workflow(devices=2))
    device = field.device("pi", link=FAST)
    await until(lambda: field.connected("pi"))
    device.relay.cut()
    await until(lambda: caplog.text.count("pi joined") == 2)
    field.device("other")

    (round,) = await field.finish()
    assert outcomes(round) == {"pi": "accepted", "other": "accepted"}


@pytest.mark.parametrize("direction", ["down", "up"])
async def test_a_link_cut_in_a_transfer_which_continues_from_its_offset(field, direction):
    await field.serve(workflow(**MEDIUM, deadline_s=60))
    device = field.device("pi", link={f"{direction}link": "4Mbit"})
    await until(lambda: crossed(device, direction) > 0.6 * field.model_bytes)
    device.relay.cut()
    device.relay.set_channel(channel(FAST))

    await field.finish()
    assert device.relay.connections > 1
    assert crossed(device, direction) < 1.4 * field.model_bytes  # from the start it would be 1.6
    assert_moved(*device.worker.received, field.model, 0.01)


async def test_a_link_cut_in_training_and_the_finished_update_waits_for_it(field):
    await field.serve(workflow(deadline_s=60))
    device = field.device("pi", ScriptedWorker(free_rounds=0), link=FAST)
    await until(lambda: device.worker.received)
    device.relay.black_hole(True)
    device.relay.cut()
    await until(lambda: not field.connected("pi"))
    device.worker.release()
    await asyncio.sleep(0.5)
    assert not field.rounds
    device.relay.black_hole(False)

    await field.finish()
    assert_moved(*device.worker.received, field.model, 0.01)
    assert await device.task == "completed"


async def test_a_tensor_over_4_mib_travels_both_ways(field):
    await field.serve(workflow(**LARGE, deadline_s=120))
    device = field.device("pi", ScriptedWorker(step=0.001))

    await field.finish()
    (model,) = device.worker.received
    assert max(tensor.nbytes for tensor in model.values()) > 4 << 20
    assert_moved(model, field.model, 0.001)


async def behind_gates(field):
    """A device with an order for a 1.2 MB model, and an event that opens each way of its link."""
    await field.serve(workflow(**MEDIUM, deadline_s=600), keepalive_s=600)
    up, down = asyncio.Event(), asyncio.Event()

    async def forward(reader, writer, gate):
        with closing(writer), suppress(ConnectionError):
            while (data := await reader.read(1 << 20)) and await gate.wait():
                writer.write(data)

    async def accept(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", field.server.port)
        await asyncio.gather(forward(reader, far_writer, up), forward(far_reader, writer, down))

    listener = field.stack.enter_context(closing(await asyncio.start_server(accept, "127.0.0.1")))
    field.address = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    for gate in (up, down):
        gate.set()
    puppet = await Puppet.joined(field, "pi")
    for gate in (up, down):
        field.stack.callback(gate.set)
    return puppet, await puppet.next_order(), up, down


async def test_a_megabyte_goes_up_before_any_answer_so_a_long_link_can_be_filled(field):
    puppet, order, _, down = await behind_gates(field)
    header = UploadHeader(report={"order": order.id}, update={"size": 1_100_000}, resume=True)
    call = puppet.stub.Upload(metadata=puppet.metadata)
    await call.write(UploadRequest(header=header))
    await call.read()

    down.clear()
    await asyncio.wait_for(call.write(UploadRequest(piece=bytes(1_000_000))), PATIENCE_S)
    buffer = field.server.transport.sessions["pi"].exchange.buffer
    await until(lambda: buffer.received == 1_000_000)


async def test_a_megabyte_comes_down_before_any_answer(field, monkeypatch):
    monkeypatch.setattr(transfer, "SMALLEST_WINDOW", transfer.LARGEST_WINDOW)
    puppet, order, up, down = await behind_gates(field)
    down.clear()
    call = puppet.stub.Download(metadata=puppet.metadata)
    await call.write(DownloadRequest(order=order.id))
    await until(lambda: field.server.transport.sessions["pi"].exchange.transfer)

    up.clear()
    down.set()
    received = b""
    while len(received) < 1_000_000:
        received += (await asyncio.wait_for(call.read(), PATIENCE_S)).piece
    assert field.run.builder.model_version("task", 0).whole.data.startswith(received)


async def test_transfers_past_the_limit_wait_their_turn(field, monkeypatch):
    monkeypatch.setattr(transfers, "MAX_TRANSFERS", 1)
    await field.serve(workflow(devices=2, deadline_s=60))
    stalled, waiting = [await Puppet.joined(field, name) for name in ("stalled", "waiting")]
    call = stalled.stub.Download(metadata=stalled.metadata)
    await call.write(DownloadRequest(order=(await stalled.next_order()).id))
    await call.read()

    download = asyncio.create_task(waiting.download(await waiting.next_order()))
    await asyncio.sleep(0.5)
    assert not download.done()
    call.cancel()
    assert "output.bias" in await download
