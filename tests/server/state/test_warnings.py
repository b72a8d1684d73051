"""A warning is logged once, saved, resumed and cleared, whoever raises it."""

import json
from contextlib import closing

from fedflock_server.jobs.store import Store
from fedflock_server.state.events import Warned, WarningCleared
from fedflock_server.state.records import RunWarning
from tests.server.coordinator.world import World, workflow

UNITS = RunWarning(kind="units", text="d1 is in other units", task="a", device="d1")
SPLIT = RunWarning(kind="split", text="rows leak", task="a")


def running():
    world = World(workflow({"a": {"max_rounds": 5}})).start()
    return world.run(lambda: world.rounds())


def test_a_warning_is_logged_once_and_keeps_its_latest_text():
    world, later = running(), UNITS.model_copy(update={"text": "d1 is still in other units"})
    for warning in (UNITS, SPLIT, UNITS, later):
        world.tell(Warned(warning))
    assert world.run().summary.warnings == [later, SPLIT]
    assert [text for text in world.notices() if "units" in text] == ["a: d1 is in other units"]


def test_a_warning_and_its_clearing_both_outlive_a_restart():
    world = running()
    world.tell(Warned(UNITS))
    world.tell(Warned(SPLIT))
    world.run(lambda: len(world.rounds()) == 2).restart().start()
    assert world.coordinator.summary().warnings == [UNITS, SPLIT]

    world.tell(WarningCleared("a", "units", "d0"))
    world.tell(WarningCleared("a", "split"))
    world.run(lambda: len(world.rounds()) == 3).restart().start()
    assert world.run().summary.warnings == [UNITS]
    cleared = [text for text in world.notices() if "no longer" in text]
    assert cleared == ["a: the warning split no longer holds"]


def test_warnings_reach_the_files_of_a_run_that_cannot_start_in_one_commit(tmp_path):
    world = World(workflow())
    world.tell(Warned(UNITS))
    world.tell(Warned(SPLIT))
    (commit,) = world.run(until=60).commits
    with closing(Store(tmp_path)) as store:
        store.commit(commit, None)
    assert json.loads((tmp_path / "summary.json").read_text())["warnings"] == [
        {"kind": "units", "text": "d1 is in other units", "task": "a", "device": "d1"},
        {"kind": "split", "text": "rows leak", "task": "a"},
    ]
    assert world.start().run().summary.status == "completed"
