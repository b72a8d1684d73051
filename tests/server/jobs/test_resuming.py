from contextlib import closing

import pytest

from fedflock_common.errors import InputError
from fedflock_server.jobs.resuming import differences
from fedflock_server.jobs.run import open_store
from fedflock_server.workflow import load_workflow
from tests.server.jobs.store_writer import commits, model

WORKFLOW = """
tasks:
  a: {dataset: iris, model: mlp, selector: fedcs, target_accuracy: 0.8, max_rounds: 10}
  b: {dataset: iris, model: mlp}
  quorum: {dataset: iris, model: mlp, after: [a, b]}
"""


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
    old, new = (flow.model_dump(mode="json") for flow in (load(), load({key: value})))
    assert list(differences(old, new)) == ([change] if change else [])


def test_a_folder_refuses_a_changed_workflow_once_it_holds_a_round(load, tmp_path):
    open_store(load({"seed": 5}), tmp_path, "wall").close()
    with closing(open_store(load(), tmp_path, "wall")) as store:
        store.commit(commits()[0], model(1))
    with pytest.raises(InputError, match="different workflow: seed was 0, and is now 5"):
        open_store(load({"seed": 5}), tmp_path, "wall")
    with pytest.raises(InputError, match="clock was wall, and is now virtual"):
        open_store(load(), tmp_path, "virtual")
    with closing(open_store(load({"tasks.a.max_rounds": 20}), tmp_path, "wall")) as store:
        assert store.state().tasks["a"].rounds == 1
