"""Selectors on what real devices measure."""

from collections import Counter
from statistics import median

import pytest

from fedflock_server.selection import SELECTORS
from tests.server.rpc.harness import outcomes, workflow

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("selector", SELECTORS)
async def test_every_selector_finishes_rounds_over_grpc(field, selector):
    top = {"clusters": 2, "scheduler": "heft"}
    task = {"dataset": "iris", "selector": selector, "devices_per_round": 2, "max_rounds": 4}
    await field.serve(workflow(4, top, **task, training={"epochs": 2, "batch_size": 8}))
    for number in range(1, 5):
        field.device(f"pi-{number}", real=True, shard=number)

    rounds = await field.finish()
    assert [round["round"] for round in rounds] == [1, 2, 3, 4]
    assert {each for round in rounds for each in outcomes(round).values()} <= {
        "accepted",
        "surplus",
    }
    assert rounds[-1]["validation_loss"] < rounds[0]["validation_loss"]


@pytest.mark.parametrize(
    "selector", ["fedcsga", {"name": "fedmix", "latency_weight": 2}], ids=["fedcsga", "fedmix"]
)
async def test_a_slowed_device_is_measured_as_slow_and_chosen_less(field, selector):
    """At FedMIX's usual weight, the highest loss would outweigh any latency."""
    task = {"dataset": "iris", "selector": selector, "devices_per_round": 2, "max_rounds": 16}
    await field.serve(workflow(4, **task))
    for number, name in enumerate(["a", "b", "c", "slow"], 1):
        field.device(name, real=True, shard=number, speed=40 if name == "slow" else None)

    parts = [each for round in await field.finish() for each in round["devices"]]
    known = field.run.coordinator.state.devices
    pace = {id: device.shards["task"].seconds_per_sample[0] for id, device in known.items()}
    assert pace.pop("slow") >= 1 / 40 > 3 * median(pace.values())
    chosen = Counter(each["id"] for each in parts)
    assert chosen["slow"] < len(parts) / 4 / 1.5  # well under an even share
