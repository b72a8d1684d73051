"""A device's features travel in its Join, and decide which tasks it gets."""

from fedflock_client.learners.worker import TorchWorker
from fedflock_client.options import DeviceOptions
from fedflock_common.wire.orders import FEATURES
from tests.server.rpc.harness import ScriptedWorker, outcomes, workflow


async def test_work_goes_only_to_devices_that_list_what_it_needs(field, caplog):
    await field.serve(workflow(devices=3, codec="topk"))
    field.device("released")  # it lists nothing
    field.device("newer", ScriptedWorker(features=[*FEATURES, "from a later release"]))
    limited = field.device("limited", ScriptedWorker(features=FEATURES - {"topk"}))

    (round,) = await field.finish()
    assert outcomes(round) == {"released": "accepted", "newer": "accepted"}
    assert limited.worker.received == []
    assert "limited gets no work, because it does not support topk" in caplog.text
    assert await limited.task == "completed"


def test_a_device_lists_every_feature_of_its_release():
    assert set(TorchWorker(DeviceOptions()).capabilities().features) == FEATURES
