"""What devices send, and how often it counts."""

import asyncio
import math
from contextlib import suppress
from functools import partial

import grpc
import numpy as np
import pytest

from fedflock_client import agent
from fedflock_client.telemetry import Telemetry
from fedflock_common.tensors.weights import encode
from fedflock_common.wire.transfer import describe
from fedflock_common.wire.v1.fleet_pb2 import Holding, SessionRequest, UploadRequest
from fedflock_common.wire.v1.work_pb2 import STATUS_DONE, WORK_PROBE, Blob, Effort, Report, Transfer
from fedflock_server.rpc.transfers import ModelTransfers
from tests.server.rpc.harness import (
    ScriptedWorker,
    assert_moved,
    channel,
    outcomes,
    shifted,
    until,
    workflow,
    write_blood,
)
from tests.server.rpc.manual_device import Puppet, refusal


def problem(round, id):
    return next(device["problem"] for device in round["devices"] if device["id"] == id)


async def test_an_update_whose_reply_is_lost_is_sent_again_and_counts_once(field, monkeypatch):
    attempts, upload = [], ModelTransfers.upload

    async def counted(self, device, context):
        try:
            await upload(self, device, context)
        finally:
            attempts.append(device)

    monkeypatch.setattr(ModelTransfers, "upload", counted)
    await field.serve(workflow(devices=2, deadline_s=60))
    unlucky = field.device("unlucky", ScriptedWorker(0.01, free_rounds=0), link="1Gbit")
    other = field.device("other", ScriptedWorker(0.03, free_rounds=0))
    await until(lambda: unlucky.worker.received)
    unlucky.relay.set_channel(channel({"downlink": "1kbit"}))
    unlucky.worker.release()
    await until(lambda: attempts == ["unlucky"])
    unlucky.relay.cut()
    unlucky.relay.set_channel(channel("1Gbit"))
    await until(lambda: attempts == ["unlucky", "unlucky"])
    other.worker.release()

    (round,) = await field.finish()
    assert outcomes(round) == {"unlucky": "accepted", "other": "accepted"}
    assert_moved(*unlucky.worker.received, field.model, 0.02)


async def test_an_upload_without_a_header_is_refused_and_the_order_stands(field):
    await field.serve(workflow(devices=1, deadline_s=60))
    puppet = await Puppet.joined(field, "puppet")
    order = await puppet.next_order()
    call = puppet.stub.Upload(iter([UploadRequest(piece=b"weights")]), metadata=puppet.metadata)
    assert await refusal(call.read()) == ("INVALID_ARGUMENT", "an upload begins with a header")
    assert await puppet.upload(order, await puppet.download(order)) == "OK"


async def test_duplicate_simultaneous_and_last_round_uploads_count_once_or_never(field):
    await field.serve(workflow(devices=2, max_rounds=2, deadline_s=60))
    other = field.device("other", ScriptedWorker(0.03, free_rounds=0))
    puppet = await Puppet.joined(field, "puppet")
    first = await puppet.next_order()
    start = await puppet.download(first)
    wrong = shifted(start, 5)

    at_once = [puppet.upload(first, shifted(start, 0.01)) for _ in range(5)]
    assert (await asyncio.gather(*at_once)).count("OK") == 1
    assert await puppet.upload(first, wrong) == "NOT_FOUND"
    other.worker.release()

    second = await puppet.next_order()
    assert await puppet.upload(first, wrong) == "NOT_FOUND"
    assert await puppet.upload(second, shifted(await puppet.download(second), 0.01)) == "OK"
    await field.finish()
    assert await puppet.upload(second, wrong) == "NOT_FOUND"
    assert_moved(start, field.model, 0.04)


@pytest.mark.slow
async def test_batch_norm_statistics_are_averaged_and_its_counter_keeps_its_form(field):
    def statistics(value):
        def script(_, weights):
            buffers = [name for name in weights if "running" in name or "tracked" in name]
            return weights | {name: np.full_like(weights[name], value) for name in buffers}

        return script

    await field.serve(workflow(devices=2, model="resnet18", deadline_s=120))
    field.device("small", ScriptedWorker(samples=100, script=statistics(1)))
    field.device("large", ScriptedWorker(samples=200, script=statistics(4)))

    await field.finish()
    model = field.model
    assert model["norm.running_mean"] == pytest.approx(3)
    assert model["norm.running_var"] == pytest.approx(3)
    counter = model["norm.num_batches_tracked"]
    assert (counter.shape, counter.dtype, counter) == ((), np.int64, 3)


async def test_shards_of_one_sample_and_one_off_a_batch(field):
    sizes, top = (1, 7, 9), {"min_devices": 3}
    await field.serve(workflow(top=top, dataset="blood", max_rounds=2, training={"batch_size": 8}))
    for size in sizes:
        data = write_blood(field.folder / f"data-{size}", size)
        field.device(f"has-{size}", real=True, data_folder=data)

    for round in await field.finish():
        counted = [each["samples"] for each in round["devices"] if each["outcome"] == "accepted"]
        assert counted == list(sizes)
        assert math.isfinite(round["validation_loss"])


@pytest.mark.parametrize("selector", ["fedmix", "fedcsga"])
async def test_dirichlet_0_01_leaves_devices_without_a_sample(field, selector):
    top = {"fleet": {"devices": 8, "partition": {"dirichlet": 0.01}}}
    await field.serve(workflow(8, top, dataset="iris", selector=selector, max_rounds=3))
    devices = [field.device(f"pi-{n}", real=True) for n in range(8)]

    rounds = await field.finish()
    known = field.run.coordinator.state.devices
    empty = {id for id, device in known.items() if not device.shards}
    assert empty and not any(empty & outcomes(round).keys() for round in rounds)
    assert {await device.task for device in devices} == {"completed"}


@pytest.mark.parametrize(
    ("bias", "reason"),
    [
        (np.full(10, np.nan, np.float32), "holds NaN"),
        (np.zeros(11, np.float32), "has shape (11,), not (10,)"),
        (np.zeros(1, np.float32), "has shape (1,), not (10,)"),
    ],
    ids=["nan", "wrong shape", "broadcasts"],
)
async def test_a_bad_update_is_rejected_with_a_reason(field, caplog, bias, reason):
    await field.serve(workflow(devices=2))
    good = field.device("good")
    field.device("bad", ScriptedWorker(script=lambda _, weights: weights | {"output.bias": bias}))

    (round,) = await field.finish()
    assert outcomes(round) == {"good": "accepted", "bad": "rejected"}
    assert reason in problem(round, "bad") and reason in caplog.text
    assert_moved(*good.worker.received, field.model, 0.01)


@pytest.mark.parametrize(
    ("forge", "reason"),
    [
        (lambda blob: (blob, Blob(size=len(blob), digest=bytes(16))), "digest"),
        (lambda blob: (b"not tensors", None), "not a readable set of tensors"),
        (lambda blob: (b"", None), "not a readable set of tensors"),
        (lambda blob: (blob, Blob(size=2**60)), "and the model only"),
        (lambda blob: (blob + b"more", describe(blob)), "do not add up"),
    ],
    ids=["digest", "garbage", "nothing", "huge", "longer than announced"],
)
async def test_a_damaged_upload_is_rejected_with_a_reason(field, forge, reason):
    await field.serve(workflow(devices=2))
    field.device("good")
    puppet = await Puppet.joined(field, "bad")
    order = await puppet.next_order()
    blob = encode(await puppet.download(order))

    assert await puppet.upload(order, *forge(blob)) == "INVALID_ARGUMENT"
    (round,) = await field.finish()
    assert outcomes(round) == {"good": "accepted", "bad": "rejected"}
    assert reason in problem(round, "bad")


async def test_a_device_whose_training_raises_reports_it_and_serves_the_next_round(field):
    def out_of_memory_once(order, weights):
        if order.round == 1:
            raise RuntimeError("NVML_SUCCESS == r INTERNAL ASSERT FAILED")
        return weights

    await field.serve(workflow(devices=2, max_rounds=2))
    field.device("pi")
    field.device("jetson", ScriptedWorker(script=out_of_memory_once))

    first, second = await field.finish()
    assert (outcomes(first)["jetson"], outcomes(second)["jetson"]) == ("failed", "accepted")
    assert problem(first, "jetson") == "RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED"


async def test_reports_go_on_without_a_temperature(field, monkeypatch):
    for number in range(2):
        (zone := field.folder / f"sys/class/thermal/thermal_zone{number}").mkdir(parents=True)
        (zone / "type").write_text("cpu-thermal")
    (zone / "temp").touch()  # one is missing, and one empty
    monkeypatch.setattr(agent, "Telemetry", partial(Telemetry, field.folder))
    await field.serve(workflow())
    field.device("orin")

    await field.finish()
    readings = await until(lambda: field.server.transport.sessions["orin"].readings)
    assert readings.memory_used_bytes > 0 and not readings.HasField("temperature_c")


@pytest.mark.parametrize("selector", ["fedmix", "fedcsga", "oort"])
@pytest.mark.parametrize("wild", [math.inf, -1e300, 5e-324, math.nan])
@pytest.mark.slow
async def test_wild_claims_are_bounded(field, selector, wild):
    await field.serve(workflow(devices=2, selector=selector, max_rounds=3, max_samples=500))
    field.device("honest")
    shard_summary = Holding(samples=2**63, labels=[2**63] * 10, seconds_per_sample=[wild])
    puppet = await Puppet.joined(field, "wild", shard_summary)
    claims = {
        "effort": Effort(
            samples_seen=2**63, compute_s=wild, loss=wild, rms_loss=wild, loss_before=wild
        ),
        "download": Transfer(size=2**63, seconds=wild),
    }
    while order := await puppet.next_order():
        if order.work == WORK_PROBE:
            report = Report(order=order.id, status=STATUS_DONE, **claims)
            await puppet.session.write(SessionRequest(report=report))
        else:
            await puppet.upload(order, await puppet.download(order), **claims)

    rounds = await field.finish()
    parts = [each for round in rounds for each in round["devices"] if each["id"] == "wild"]
    assert parts or selector == "fedmix"  # which passes over a device that fails its probe
    for part in parts:
        lasted_s = part["finished_s"] - part["started_s"] + 1
        assert (part["samples"], part["bytes_down"]) == (500, field.model_bytes)
        assert 0 < part["compute_s"] < lasted_s and 0 < part["download_s"] < lasted_s
        # Selectors favour a high loss, so NaN must not become one.
        assert part["loss"] is None if math.isnan(wild) else 0 <= part["loss"] <= 100


async def test_a_holding_that_does_not_fit_the_task_is_refused(field):
    await field.serve(workflow())
    shard_summary = Holding(samples=3, labels=[1, 2], seconds_per_sample=[1])
    code, reason = await refusal(Puppet.joined(field, "odd", shard_summary))
    assert (code, reason) == ("INVALID_ARGUMENT", "what it holds for task does not fit the task")


async def test_an_oversize_message_ends_only_its_own_session(field):
    await field.serve(workflow(devices=2))
    puppet = await Puppet.joined(field, "loud")
    with suppress(grpc.aio.AioRpcError):  # it may be hung up on before it has finished
        await puppet.session.write(SessionRequest(report=Report(reason="x" * (5 << 20))))
    await refusal(puppet.session)
    await until(lambda: not field.connected("loud"))

    field.device("one"), field.device("two")
    (round,) = await field.finish()
    assert outcomes(round) == {"one": "accepted", "two": "accepted"}
