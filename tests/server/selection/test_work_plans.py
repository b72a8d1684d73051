import pytest

from fedflock import Candidate
from fedflock_server.selection.work_plans import WORK_PLANS, FittedWork
from fedflock_server.state.commands import Send
from tests.server.coordinator.world import World, workflow


def cohort(*paces, samples=100):
    return [
        Candidate(id=f"d{n}", samples=samples, seconds_per_sample=s) for n, s in enumerate(paces)
    ]


@pytest.mark.parametrize("name", WORK_PLANS)
@pytest.mark.parametrize("devices", [cohort(0.01), cohort(1e-9, 0.01, 3600), cohort(0, samples=1)])
def test_every_plan_gives_chosen_devices_a_positive_whole_number_of_samples(name, devices):
    plan = WORK_PLANS[name]().plan(devices)
    assert plan.keys() <= {device.id for device in devices}
    assert all(type(samples) is int and samples > 0 for samples in plan.values())


def test_fitted_work_ends_at_a_common_deadline_within_its_bounds():
    plan = FittedWork().plan(cohort(2**-10, 2**-6, 2**-5, 1))
    assert plan == {"d0": 100, "d1": 50, "d2": 25, "d3": 1}


@pytest.mark.parametrize("selector", ["random", "adaptive", "fedcsga"])
@pytest.mark.parametrize(("plan", "samples"), [("epochs", 0), ({"name": "equal", "samples": 7}, 7)])
def test_a_tasks_plan_applies_whichever_selector_chooses(selector, plan, samples):
    world = World(workflow({"a": {"selector": selector, "work_plan": plan}})).start().run()
    assert {send.order.samples for send in world.issued(Send)} == {samples}
    assert world.rounds()[0].devices[0].reason.endswith(f"it {samples or 'all its'} samples")
