"""What the coordinator relies on, for every selector."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from pydantic import ValidationError

from fedflock_server.selection import SELECTORS
from tests.server.selection.driver import FakeFleet, device, mixed_devices, random_subset

VARIANTS = [(name, {}) for name in SELECTORS if name != "fedcsga"] + [
    ("fedcsga", {"generations": 3}),
    ("fedcsga", {"solver": "sweep", "link_aware": True}),
    ("fedmix", {"probe": "reported", "loss_threshold": 0.5}),
    ("fedmix", {"collapse_ratio": None, "ratio": 1, "min_budget": 3}),
    ("inter", {"probe": "reported"}),
    ("oort", {"pacer_window": 2}),
]
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(params=VARIANTS, ids=lambda v: "-".join([v[0], *v[1]]))
def variant(request):
    name, options = request.param
    return name, lambda: SELECTORS[name](**options)


def check(name, fleet, choice):
    round = fleet.round
    offered = {c.id for c in round.members}
    if name in ("adaptive", "fedmix", "inter", "psi", "tdcfl-like"):
        offered |= {c.id for c in round.outsiders}
    assert choice.reasons and choice.reasons.keys() <= offered
    assert all(0 < len(reason) < 100 and "nan" not in reason for reason in choice.reasons.values())
    assert all(math.isfinite(value) for value in choice.notes.values())
    assert choice.enough is None or 1 <= choice.enough < len(choice.reasons)
    if name not in ("coda", "psi"):
        assert (choice.enough or len(choice.reasons)) <= round.cohort_size


def churn(name, selector, seed, through_json=False):
    rng = np.random.default_rng(seed)
    fleet = FakeFleet(selector, mixed_devices(30, 3, rng), cohort_size=5, seed=seed)
    late = random_subset(fleet.devices, 0.3, rng)
    choices = []
    for step in range(24):
        if step == 16:
            fleet.cluster = 1
        fleet.measure(f"d{rng.integers(30):02}", transfer_s=rng.lognormal(0, 3))
        choice = fleet.run_round(
            away=random_subset(fleet.devices, rng.choice([0, 0.3, 0.8]), rng)
            | (late if step < 8 else set()),
            silent=random_subset(fleet.devices, 0.2, rng),
            failing=random_subset(fleet.devices, 0.2, rng),
        )
        if choice is not None:
            check(name, fleet, choice)
            choices.append(choice)
        if through_json:
            memory = fleet.selector.memory
            saved = json.dumps(memory.model_dump(mode="json"), allow_nan=False, sort_keys=True)
            restored = type(memory).model_validate_json(saved)
            fleet.selector = selector.model_copy(update={"memory": restored})
    assert len(choices) > 16
    return choices


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_choices_are_valid_under_churn_and_survive_a_restart_each_round(variant, seed):
    name, make = variant
    assert churn(name, make(), seed) == churn(name, make(), seed, through_json=True)


DEGENERATE = {
    "one device": ([device("a", labels=(100,))], 5),
    "cohort of one": ([device(id, cluster=i % 2) for i, id in enumerate("abcdef")], 1),
    "all alike": ([device(id, cluster=i % 2, labels=(50, 50)) for i, id in enumerate("abcdef")], 2),
    "zeros": ([device(id, samples=0, seconds_per_sample=0, labels=(0, 0)) for id in "abcd"], 2),
    "extremes": (
        [
            device("a", samples=1, seconds_per_sample=1e-12, labels=(1,)),
            device("b", samples=10**9, seconds_per_sample=1e3, labels=(0, 0, 10**9)),
            device("c", transfer_s=1e9, times_chosen=10**6),
        ],
        2,
    ),
}


@pytest.mark.parametrize("case", DEGENERATE)
@pytest.mark.parametrize("loss", [0.0, 1e30])
def test_choices_are_valid_for_degenerate_fleets(variant, case, loss):
    name, make = variant
    devices, cohort_size = DEGENERATE[case]
    fleet = FakeFleet(
        make(), {c.id: c for c in devices}, cohort_size, losses={c.id: loss for c in devices}
    )
    for step in range(6):
        check(name, fleet, fleet.run_round(failing=fleet.devices if step == 1 else ()))


def test_copes_when_no_probed_device_answers(variant):
    name, make = variant
    fleet = FakeFleet(make(), mixed_devices(30, 3, np.random.default_rng(0)), cohort_size=5)
    for number in (1, 2):
        selector = make()
        round = fleet.round_view(list(fleet.devices.values()), number, "choose")
        selector.to_probe(round)
        fleet.round = round
        check(name, fleet, selector.choose(round))


@pytest.mark.parametrize("name", SELECTORS)
def test_options_are_documented_and_misspellings_refused(name):
    kind = SELECTORS[name]
    assert all(info.description for key, info in kind.model_fields.items() if key != "memory")
    with pytest.raises(ValidationError, match="unknown key 'ratoi'"):
        kind(ratoi=1)


def test_importing_loads_neither_torch_nor_scipy():
    code = "import sys, fedflock_server.selection; print({'torch', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


MANUAL = Path(__file__).parents[3] / "docs" / "methods.md"


@pytest.mark.parametrize("name", SELECTORS)
def test_the_manual_names_every_option(name):
    options = SELECTORS[name].model_fields.keys() - {"memory"}
    assert {name, *options} <= set(re.findall(r"`([\w-]+)`", MANUAL.read_text()))


def test_the_manuals_example_selector_remembers_its_position():
    defined = {"__name__": "manual"}
    exec(re.search(r"```python(.*?)```", MANUAL.read_text(), re.DOTALL)[1], defined)
    fleet = FakeFleet(defined["InTurn"](), {id: device(id) for id in "abc"}, cohort_size=2)
    assert ["".join(fleet.run_round().reasons) for _ in range(3)] == ["ab", "ca", "bc"]
