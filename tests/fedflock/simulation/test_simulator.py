"""Whole simulated runs, with real training on scikit-learn's small datasets."""

import itertools
import json

import pytest

from fedflock.simulation.simulator import simulate
from fedflock.simulation.timing import DeviceTiming
from fedflock_common.errors import FedflockError, InputError
from fedflock_server.selection import SELECTORS
from fedflock_server.workflow import Workflow

pytestmark = pytest.mark.slow

FLEET = {"devices": 8, "partition": {"dirichlet": 1}, "samples_per_second": [100, 400]}
DROPOUT = {"dropout": {"present_s": 10, "absent_s": 10}}


def workflow(task=None, **keys):
    plain = {"dataset": "digits", "model": "mlp", "selector": "random"}
    task = plain | {"devices_per_round": 4, "max_rounds": 4} | (task or {})
    return Workflow.model_validate({"fleet": FLEET, "tasks": {"t": task}} | keys)


@pytest.fixture
def run(tmp_path):
    """Gives the summary, and the rounds."""
    names = itertools.count()

    def run(flow, name=None, watcher=None):
        out = tmp_path / (name or str(next(names)))
        summary = simulate(flow, out, tmp_path, watcher)
        return summary, [json.loads(line) for line in (out / "rounds.jsonl").open()]

    return run


def chosen(rounds):
    return [[device["id"] for device in each["devices"]] for each in rounds]


def test_a_model_learns_to_its_target(run):
    summary, rounds = run(workflow({"target_accuracy": 0.85, "max_rounds": 60}))
    assert (summary.status, summary.clock) == ("completed", "virtual")
    assert rounds[-2]["validation_accuracy"] < 0.85 <= rounds[-1]["validation_accuracy"]
    assert summary.tasks["t"].test_accuracy > 0.75


def test_the_seed_decides_everything(run):
    def flow(seed):
        fleet = FLEET | {"links": ["lte", "shannon"]}
        return workflow({"selector": "fedmix"}, seed=seed, fleet=fleet, simulation=DROPOUT)

    first, again, other = run(flow(1)), run(flow(1)), run(flow(2))
    assert first == again
    assert first[1] != other[1]


@pytest.mark.parametrize("selector", ["fedcsga", "fedmix", "oort"])
def test_an_interrupted_run_ends_like_an_unbroken_one(run, selector):
    def interrupt(summary):
        if summary.tasks["t"].rounds == 2:
            raise KeyboardInterrupt

    flow = workflow({"selector": selector, "max_rounds": 5})
    with pytest.raises(KeyboardInterrupt):
        run(flow, "broken", interrupt)
    (resumed, rounds), (whole, expected) = run(flow, "broken"), run(flow)
    assert chosen(rounds) == chosen(expected)
    assert [r["validation_loss"] for r in rounds] == [r["validation_loss"] for r in expected]
    assert resumed.completion_s == pytest.approx(whole.completion_s)


def test_a_finished_run_is_left_as_it_is(run):
    (first, rounds), (second, rounds_later) = (run(workflow(), "same") for _ in range(2))
    assert [each.kind for each in second.warnings if each not in first.warnings] == [
        "nothing_to_train"
    ]
    assert (second.model_copy(update={"warnings": first.warnings}), rounds_later) == (first, rounds)


@pytest.mark.parametrize("selector", SELECTORS)
def test_every_selector_trains_a_model(run, selector):
    task = {"selector": selector, "devices_per_round": 3, "max_rounds": 6}
    summary, rounds = run(workflow(task, clusters=2, scheduler="heft"))
    assert (summary.status, len(rounds)) == ("completed", 6)
    assert rounds[-1]["validation_loss"] < rounds[0]["validation_loss"]


def test_methods_meet_the_same_training_settings(run):
    def draws(selector):
        task = {"selector": selector, "devices_per_round": 6, "training": [{}, {"epochs": 2}]}
        rounds = run(workflow(task))[1]
        return {(r["round"], d["id"]): d["setting"] for r in rounds for d in r["devices"]}

    one, other = draws("random"), draws("greedyfl")
    shared = one.keys() & other.keys()
    assert {one[key] for key in shared} == {0, 1}
    assert all(one[key] == other[key] for key in shared)


def test_time_is_download_plus_compute_plus_upload_plus_scoring(run):
    links = {"uplink": "1Mbit", "downlink": "4Mbit"}
    fleet = {"devices": 1, "samples_per_second": 100, "links": [links]}
    task = {"max_rounds": 1, "training": {"epochs": 2, "batch_size": 30}}
    costs = {"step_overhead": 15, "server_samples_per_second": 100}
    summary, (only,) = run(workflow(task, fleet=fleet, simulation=costs))
    (device,) = only["devices"]
    # Two epochs, and two batches scored at a third of the cost; a step of 30 costs 45.
    assert device["compute_s"] == pytest.approx((2 * device["samples"] + 60 / 3) * 1.5 / 100)
    assert device["upload_s"] == pytest.approx(8 * summary.bytes_up / 1e6, rel=0.06)
    assert device["download_s"] == pytest.approx(8 * summary.bytes_down / 4e6, rel=0.06)
    on_device = device["download_s"] + device["compute_s"] + device["upload_s"]
    scoring_s = (1797 - device["samples"]) / 100  # validation and test
    assert summary.completion_s == pytest.approx(on_device + scoring_s, abs=0.01)


def test_the_papers_accounting_charges_only_uploads_and_training(run):
    fleet = {"devices": 1, "links": ["10Mbit"]}
    as_paper = {"compute": "paper", "accounting": "paper"}
    summary, (only,) = run(workflow({"max_rounds": 1}, fleet=fleet, simulation=as_paper))
    (device,) = only["devices"]
    assert (summary.bytes_up, summary.bytes_down) == (5e7 / 8, 0)
    cycles = device["samples"] * 64 * 8 * 1000
    assert cycles / 2.5e9 <= device["compute_s"] <= cycles / 1.2e9
    assert summary.completion_s == pytest.approx(5 + device["compute_s"], rel=0.06)


def test_devices_slow_down_and_recover(run):
    slowdown = {"normal_s": 1, "slow_s": 1, "factor": 7}
    fleet = {"devices": 2, "samples_per_second": 1000}
    _, rounds = run(workflow({"max_rounds": 8}, fleet=fleet, simulation={"slowdown": slowdown}))
    times_s = [each["devices"][0]["compute_s"] for each in rounds]
    factors = [round(seconds / times_s[0], 6) for seconds in times_s]
    assert set(factors) == {1, 7}
    assert 1 in factors[factors.index(7) :]


@pytest.mark.parametrize("restart", [False, True])
def test_devices_drop_out_and_return(run, restart):
    flow = workflow({"max_rounds": 20, "deadline_s": 3}, simulation=DROPOUT)
    if restart:
        run(workflow({"max_rounds": 5}, simulation=DROPOUT), "out")
    summary, rounds = run(flow, "out")
    assert summary.status == "completed"
    turns = [device for each in rounds for device in each["devices"]]
    assert sum(turn["outcome"] == "lost" for turn in turns) > 3
    returned = False
    for turn in (turn for turn in turns if turn["outcome"] == "accepted"):
        spells = DeviceTiming(flow, flow.fleet.ids.index(turn["id"])).online_periods()
        arrived_s, _ = next(spell for spell in spells if spell[1] >= turn["finished_s"])
        assert arrived_s <= turn["finished_s"] - turn["compute_s"], "it trained while absent"
        returned |= arrived_s > 0
    assert returned


def test_tasks_wait_for_their_parents_and_siblings_overlap(run):
    task = {"dataset": "digits", "model": "mlp", "max_rounds": 3}
    tasks = {"a": task, "b": task | {"after": "a"}, "c": task | {"after": "a"}}
    summary, _ = run(workflow(tasks=tasks, fleet={"devices": 8}, scheduler="heft"))
    a, b, c = (summary.tasks[name] for name in "abc")
    assert a.finished_s <= min(b.started_s, c.started_s)
    assert max(b.started_s, c.started_s) < min(b.finished_s, c.finished_s)


@pytest.mark.parametrize(
    ("task", "keys"),
    [
        ({"deadline_s": 0.001}, {}),
        ({"training": {"epochs": 500}}, {"simulation": DROPOUT}),
    ],
)
def test_a_round_that_can_never_end_stops_the_run(run, task, keys):
    with pytest.raises(FedflockError, match="round 1 keeps starting again"):
        run(workflow(task, **keys))


def test_a_fleet_too_small_to_start_is_refused(run):
    with pytest.raises(InputError, match="min_devices"):
        run(workflow(min_devices=9, simulation=DROPOUT))
