"""The answers, from rounds whose figures can be checked by hand."""

import pytest

from fedflock_common.wire.orders import ShardSummary
from fedflock_server.rounds.selection_record import SelectionRecord
from fedflock_server.selection.base import Candidate
from fedflock_server.state.records import DeviceRecord, RoundRecord, Summary, TaskSummary
from fedflock_server.state.run_state import DeviceProfile
from fedflock_server.web.history import MAX_BARS, RoundHistory
from fedflock_server.web.snapshot import FleetSnapshot, TaskSnapshot
from fedflock_server.web.status import DeviceStatus
from fedflock_server.web.view import MAX_POINTS, build_view

PAIR = {"fast": (1, 1), "slow": (1, 7)}
"""Seconds of compute and of transfer."""
LAGGARD = {"fast": (1, 0), "quick": (1, 0), "slow": (10, 0)}


def task(status="running", rounds=0, **keys):
    usual = {"target_accuracy": None, "max_rounds": 100, "cluster": 0, "assigned_by": None}
    return TaskSummary(status=status, rounds=rounds, started_s=0, finished_s=None, **usual | keys)


def view_of(folder, scores, tasks, snapshot=None, devices=PAIR, metric="accuracy"):
    """The rounds are those of task `a`, and take 10 s each."""
    with (folder / "rounds.jsonl").open("w") as file:
        for index, score in enumerate(scores):
            start = 10 * index
            same = {"outcome": "accepted", "reason": "", "samples": 1, "setting": 0, "loss": 1}
            same |= {"bytes_down": 0, "bytes_up": 0, "download_s": 0, "started_s": start}
            turns = [
                DeviceRecord(id=id, compute_s=c, upload_s=t, finished_s=start + c + t, **same)
                for id, (c, t) in devices.items()
            ]
            keys = {"cluster": 0, "probed": 0, "notes": {}, f"validation_{metric}": score}
            times = {"started_s": start, "finished_s": start + 10}
            record = RoundRecord(task="a", round=index + 1, devices=turns, **keys, **times)
            file.write(record.model_dump_json() + "\n")
        file.write('{"task": "a", "rou')  # still being written
    keys = {"clock": "wall", "completion_s": None, "bytes_up": 0, "bytes_down": 0}
    summary, history = Summary(status="running", tasks=tasks, **keys), RoundHistory(folder)
    history.catch_up(summary)
    history.catch_up(summary)  # no round counts twice
    return build_view("run", summary, snapshot or FleetSnapshot(), history, live=True)


def said(view, topic):
    (finding,) = (each for each in view.status.diagnosis if each.topic == topic)
    return f"{finding.tone}: {finding.headline}. {finding.detail}"


def test_time_stragglers_unused_devices_and_classes(tmp_path):
    classes = {"a": TaskSnapshot(classes=[("cat", 0.9), ("dog", 0.2), ("eel", 0.7)])}
    idle = [DeviceStatus(id="spare", state="idle")]
    view = view_of(
        tmp_path, [0.1] * 3, {"a": task(rounds=3)}, FleetSnapshot(tasks=classes, devices=idle)
    )
    assert "10% on compute, 40% on transfer, 30% waiting for others and 20% on" in said(
        view, "time"
    )
    assert said(view, "holdup") == (
        "warning: slow was last in 3 of 3 rounds. "
        "Mostly through a slow link; the others waited 18 s for it."
    )
    assert said(view, "unused") == "plain: 1 of 3 never chosen. spare. All 6 updates counted."
    assert said(view, "classes").startswith('warning: 20% on "dog" in a.')


@pytest.mark.parametrize(
    ("selector", "devices", "advice"),
    [
        ("random", PAIR, "Try codec: auto, or more epochs in a round."),
        ("adaptive", PAIR, "Try more epochs in a round, or a smaller model."),
        ("random", LAGGARD, "Try selector: adaptive, or a deadline_s."),
        ("adaptive", LAGGARD, "Try a deadline_s."),
    ],
)
def test_the_advice_names_nothing_that_is_in_use(tmp_path, selector, devices, advice):
    snapshot = FleetSnapshot(tasks={"a": TaskSnapshot(selector=selector)})
    view = view_of(tmp_path, [0.1], {"a": task(rounds=1)}, snapshot, devices)
    assert said(view, "time").endswith(advice)


@pytest.mark.parametrize(
    ("metric", "scores", "keys", "seconds"),
    [
        ("accuracy", [0.1, 0.2, 0.3], {}, 970),
        ("accuracy", [0.1, 0.2, 0.3], {"target_accuracy": 0.75}, 50),
        ("accuracy", [0.3, 0.2, 0.1], {"target_accuracy": 0.75}, 970),
        ("error", [9, 8, 7], {"target_error": 4.5}, 30),
    ],
)
def test_a_task_ends_at_its_target_or_its_last_round(tmp_path, metric, scores, keys, seconds):
    view = view_of(tmp_path, scores, {"a": task(rounds=3, metric=metric, **keys)}, metric=metric)
    assert view.status.remaining_s == seconds


@pytest.mark.parametrize(
    ("status", "shown", "expected"),
    [
        ("running", {}, "good: Training a"),
        ("waiting", {}, "plain: Planning"),
        ("waiting", {"starved": True}, "warning: a has no device"),
        ("running", {"problem": "no\x1b memory"}, "warning: A device failed at a. no\\x1b memory."),
    ],
)
def test_whether_it_is_working(tmp_path, status, shown, expected):
    snapshot = FleetSnapshot(elapsed_s=1, tasks={"a": TaskSnapshot(**shown)})
    assert said(view_of(tmp_path, [], {"a": task(status)}, snapshot), "progress").startswith(
        expected
    )


def test_a_target_out_of_reach_is_foretold(tmp_path):
    view = view_of(tmp_path, [0.5] * 12, {"a": task(rounds=12, target_accuracy=0.9)})
    assert said(view, "finish").endswith("At its present rate, a will miss its target.")


@pytest.mark.parametrize(("clusters", "expected"), [(1, [10, 30, 60]), (2, [10, 30, 40])])
def test_a_task_waits_for_its_parent_and_for_a_cluster(tmp_path, clusters, expected):
    tasks = {"a": task(rounds=1, max_rounds=2)}
    tasks |= {"b": task("waiting", max_rounds=2), "c": task("waiting", max_rounds=3)}
    shown = {name: TaskSnapshot(after=["a"], layer=1) for name in "bc"}
    view = view_of(tmp_path, [0.5], tasks, FleetSnapshot(clusters=clusters, tasks=shown))
    assert [each.remaining_s for each in view.status.tasks.values()] == expected


def test_a_view_does_not_grow_with_the_rounds_or_the_cohort(tmp_path):
    long = view_of(tmp_path, [0.5] * 2000, {"a": task(rounds=2000, max_rounds=3000)})
    (shown,) = long.tasks
    assert len(shown.points) <= MAX_POINTS + 1 and shown.points[-1][0] == 2000
    assert len(long.model_dump_json()) < 15_000

    cohort = {f"d{n}": (n / 100, 0) for n in range(200)}
    (lap,) = view_of(tmp_path, [0.5], {"a": task(rounds=1)}, devices=cohort).laps
    assert (lap.chosen, len(lap.bars), lap.bars[0][0]) == (200, MAX_BARS, "d199")


def test_each_device_left_out_gets_its_own_reason():
    def candidate(id, seconds, **keys):
        return Candidate(id=id, samples=1, seconds_per_sample=seconds, **keys)

    offered = [candidate("in", 1, loss=2), candidate("out", 9, probe_loss=0.5, times_chosen=4)]
    decision = SelectionRecord(
        **{"task": "a", "number": 1, "cluster": 0, "started_s": 0, "made_s": 0, "assignments": []},
        features=frozenset({"train"}),
        candidates={each.id: each for each in [*offered, candidate("free", 1, cluster=1)]},
        reasons={"in": "the best"},
        connected={"in", "out", "free", "mute", "ill", "kept", "empty"},
        silent={"mute"},
        busy={},
        resting={"ill": "out of memory"},
        set_aside={},
    )
    holder = DeviceProfile({"a": ShardSummary(samples=1, seconds_per_sample=(1,))})
    assert {id: decision.explain(id, holder) for id in ("in", "out", "ill")} == {
        "in": ("chosen", "the best"),
        "out": (
            "passed over",
            "needs 9.00 s (the chosen: 1.00), 1 sample (1), loss 0.50 (2.00), 4 turns (0)",
        ),
        "ill": ("resting", "out of memory"),
    }
    verdicts = [decision.explain(id, holder)[0] for id in ("free", "kept", "mute", "gone")]
    assert verdicts == ["in another cluster", "in another cluster", "too slow to answer", "away"]
    assert decision.explain("empty", DeviceProfile({}))[0] == "without data"
    too_old = DeviceProfile({}, features=frozenset())
    assert decision.explain("empty", too_old) == ("unsupported", "it does not support train")
