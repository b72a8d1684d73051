from contextlib import closing

import pytest

from fedflock_common.errors import InputError
from fedflock_server.jobs.resuming import differences
from fedflock_server.jobs.run import open_store
from fedflock_server.workflow import load_workflow
from tests.server.jobs.store_writer import checkpoint, commits

WORKFLOW = """
tasks:
  a: {dataset: iris, model: mlp, selector: fedcs, target_accuracy: 0.8, max_rounds: 10}
  b: {dataset: iris, model: mlp}
  quorum: {dataset: iris, model: mlp, after: [a, b]}
"""


def changes(stored, workflow):
    dumps = [workflow.model_dump(mode="json", exclude_defaults=each) for each in (False, True)]
    return list(differences(stored, *dumps))


@pytest.fixture
def load(tmp_path):
    (tmp_path / "flow.yaml").write_text(WORKFLOW)
    return lambda overrides=None: load_workflow(tmp_path / "flow.yaml", overrides)


@pytest.mark.parametrize(
    ("key", "value", "change"),
    [
        ("tasks.a.max_rounds", 11, None),
        ("tasks.a.target_accuracy", 0.9, None),
        ("tasks.a.target_accuracy", None, None),
        ("tasks.*.deadline_s", 5, None),
        ("tasks.*.quorum", 1, None),
        ("join_wait_s", 1, None),
        ("tasks.quorum.after", ["b", "a"], None),
        ("tasks.a.training.epochs", 1, None),
        ("tasks.a.max_rounds", 9, "tasks.a.max_rounds was 10, and is now 9"),
        ("tasks.a.target_accuracy", 0.7, "tasks.a.target_accuracy was 0.8, and is now 0.7"),
        ("tasks.b.target_accuracy", 0.7, "tasks.b.target_accuracy was unset, and is now 0.7"),
        ("seed", 1, "seed was 0, and is now 1"),
        ("tasks.quorum.dataset", "wine", "tasks.quorum.dataset was iris, and is now wine"),
        ("tasks.quorum.after", "a", "tasks.quorum.after was ['a', 'b'], and is now ['a']"),
        ("tasks.a.work_plan", "fitted", "tasks.a.work_plan was unset, and is now fitted"),
        ("tasks.a.selector", "oort", "tasks.a.selector was fedcs, and is now oort"),
        ("tasks.a.selector.deadline_s", 2, "tasks.a.selector.deadline_s was unset, and is now 2.0"),
        ("tasks.a.training.epochs", 2, "tasks.a.training.epochs was 1, and is now 2"),
        (
            "tasks.c",
            {"dataset": "iris", "model": "mlp", "after": "quorum"},
            "the tasks were a, b, quorum, and are now a, b, quorum, c",
        ),
    ],
)
def test_which_changes_still_fit(load, key, value, change):
    assert changes(load().model_dump(mode="json"), load({key: value})) == (
        [change] if change else []
    )


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("seed", 1),
        ("tasks.a.server_optimizer", "fedavg"),
        ("tasks.a.work_plan", "equal"),
        ("tasks.a.selector.deadline_s", 2),
        ("tasks.a.training.proximal_mu", 0.1),
        ("simulation.step_overhead", 3),
    ],
)
def test_a_key_that_the_stored_workflow_lacks_counts_unless_it_has_its_default(load, path, value):
    stored = section = load().model_dump(mode="json")
    *parents, key = path.split(".")
    for name in parents:
        section = section[name][0] if name == "training" else section[name]
    del section[key], stored["tasks"]["a"]["aggregation"]
    assert changes(stored, load({"tasks.a.aggregation": "mean"})) == []
    (change,) = changes(stored, load({path: value}))
    assert change.startswith(f"{path} was unset, and is now {value}")


def test_a_folder_refuses_a_changed_workflow_once_it_holds_a_round(load, tmp_path):
    open_store(load({"seed": 5}), tmp_path, "wall").close()
    with closing(open_store(load(), tmp_path, "wall")) as store:
        store.commit(commits()[0], checkpoint(1))
    with pytest.raises(InputError, match="different workflow: seed was 0, and is now 5"):
        open_store(load({"seed": 5}), tmp_path, "wall")
    with pytest.raises(InputError, match="clock was wall, and is now virtual"):
        open_store(load(), tmp_path, "virtual")
    with closing(open_store(load({"tasks.a.max_rounds": 20}), tmp_path, "wall")) as store:
        assert store.state().tasks["a"].rounds == 1
