"""A tiny model travels inside its order, and its update inside the report."""

import numpy as np

from fedflock_common.tensors.weights import decode, encode
from fedflock_common.wire.transfer import describe
from fedflock_common.wire.v1.fleet_pb2 import SessionRequest, UploadHeader
from fedflock_common.wire.v1.work_pb2 import STATUS_DONE, Report
from tests.server.rpc.harness import (
    ScriptedWorker,
    assert_moved,
    outcomes,
    shifted,
    until,
    workflow,
)
from tests.server.rpc.manual_device import Puppet


def tiny(field, **keys):
    source = "import torch\ndef build(shape, outputs): return torch.nn.Linear(shape[0], outputs)"
    (field.folder / "tiny.py").write_text(source)
    return workflow(dataset="iris", model="tiny.py:build", deadline_s=60, **keys)


async def reply(puppet, order, weights):
    blob = describe(content := encode(weights))
    blob.content = content
    header = UploadHeader(report=Report(order=order.id, status=STATUS_DONE), update=blob)
    await puppet.session.write(SessionRequest(update=header))


async def test_an_update_finished_while_the_link_is_down_arrives_without_training_again(field):
    await field.serve(tiny(field))
    device = field.device("pi", ScriptedWorker(free_rounds=0), link="1Gbit")
    await until(lambda: device.worker.received)
    device.relay.black_hole(True)
    device.worker.release()
    device.relay.cut()
    await until(lambda: not field.connected("pi"))
    device.relay.black_hole(False)

    (round,) = await field.finish()
    assert_moved(*device.worker.received, field.model, 0.01)
    (part,), summary = round["devices"], field.server.ended.result()
    assert (part["bytes_down"], part["bytes_up"]) == (summary.bytes_down, summary.bytes_up)
    assert part["bytes_down"] == field.model_bytes and part["upload_s"] > 0


async def test_an_inline_update_is_checked_and_counts_once(field):
    await field.serve(tiny(field, devices=2))
    good, bad = [await Puppet.joined(field, name) for name in ("good", "bad")]
    order = await good.next_order()
    start = decode(order.model.content)
    await reply(good, order, shifted(start, 0.01))
    await reply(good, order, shifted(start, 5))
    await reply(bad, await bad.next_order(), shifted(start, np.nan))

    (round,) = await field.finish()
    assert outcomes(round) == {"good": "accepted", "bad": "rejected"}
    assert_moved(start, field.model, 0.01)


async def test_a_larger_model_s_update_may_not_come_inline(field):
    await field.serve(workflow(devices=2))
    field.device("good")
    puppet = await Puppet.joined(field, "bad")
    order = await puppet.next_order()
    await reply(puppet, order, await puppet.download(order))

    (round,) = await field.finish()
    assert outcomes(round) == {"good": "accepted", "bad": "rejected"}
