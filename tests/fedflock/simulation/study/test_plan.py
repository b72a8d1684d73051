from pathlib import Path

import pytest

from fedflock.simulation.study.plan import load_plan
from fedflock.simulation.study.results import read_results
from fedflock.simulation.study.tables import markdown
from fedflock_common.errors import InputError

BENCHMARKS = Path(__file__).parents[4] / "benchmarks"
WORKFLOW = "tasks: {t: {dataset: iris, model: mlp, max_rounds: 3}}\n"


@pytest.fixture
def plan(tmp_path):
    def plan(text, workflow=WORKFLOW, overrides=None):
        (tmp_path / "flow.yaml").write_text(workflow)
        (tmp_path / "study.yaml").write_text(f"workflow: flow.yaml\n{text}\n")
        return load_plan(tmp_path / "study.yaml", overrides)

    return plan


def test_trials_are_ordered_by_seed_and_then_by_method(plan):
    trials = plan("methods: [random, oort]\nseeds: [7, 3]").trials
    flows = [trial.workflow() for trial in trials]
    assert [(flow.seed, flow.tasks["t"].selector.name) for flow in flows] == [
        (7, "random"),
        (7, "oort"),
        (3, "random"),
        (3, "oort"),
    ]


def test_later_changes_refine_earlier_ones(plan):
    text = """
set: {fleet.devices: 5, tasks.*.selector.population: 9, tasks.*.max_rounds: 4}
methods: {ga: {tasks.*.selector: fedcsga, fleet.devices: 6}}
settings: {small: {tasks.*.selector.population: 4, tasks.*.max_rounds: 5}}
"""
    flow = plan(text, "tasks: {t: {dataset: iris, model: mlp}}", {"tasks.*.max_rounds": 6})
    flow = flow.trials[0].workflow()
    task = flow.tasks["t"]
    assert (flow.fleet.devices, task.selector.method.population, task.max_rounds) == (6, 4, 6)


def test_an_id_follows_the_workflow_but_not_its_spelling(plan):
    def first_id(*arguments):
        return plan(*arguments).trials[0].id

    id = first_id("methods: [random]")
    respelt = "# a note\ntasks:\n  t: {max_rounds: 3, model: mlp, dataset: iris}"
    assert first_id("methods: [random, afl]\nseeds: 9\nreach: 0.5", respelt) == id
    assert first_id("methods: [random]", WORKFLOW.replace("3", "4")) != id
    assert first_id("methods: {random: afl}") != id


def test_names_cannot_leave_the_folder_or_collide(plan):
    ids = [trial.id for trial in plan("methods: {../a: random, a: random, A: random}").trials]
    assert len({id.lower() for id in ids}) == 9
    assert all(id.replace("-", "").isalnum() for id in ids)


def test_only_picks_trials_and_corrects_a_misspelling(plan):
    whole = plan("methods: [random, oort]")
    assert list(map(str, whole.only([], ["oort"], [0, 2]))) == ["oort, seed 0", "oort, seed 2"]
    with pytest.raises(InputError, match="did you mean 'oort'"):
        whole.only([], ["Oort"], [])
    with pytest.raises(InputError, match="unknown seed '5'"):
        whole.only([], [], [5])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("methods: [random, fedcgsa]", "(?s)method 'fedcgsa'.*did you mean 'fedcsga'"),
        ("methods: [afl]\nsettings: {big: {fleet.device: 9}}", "(?s)setting 'big'.*'devices'"),
        ("methods: [afl]\nsettings: [small, large]", "settings: .*dictionary|mapping"),
        ("methods: []", "methods: .*at least 1"),
        ("method: [afl]", "did you mean 'methods'"),
        ("methods: [afl]\nseeds: [1, 2, 1]", "seed 1 is given twice"),
        ("methods: [afl]\nseeds: 0", "seeds: .*at least 1"),
        ("methods: [afl]\nseeds: 1000000000000", "at most 1000"),
        ("methods: [afl]\nset: {seed: 4}", "do not set `seed`"),
        ('methods: {"a\\nb": afl}', "printable"),
        (f"methods: {dict.fromkeys('abcdefghijk', 'afl')}\nseeds: 1000", "limit of 10,000"),
    ],
)
def test_a_bad_study_is_refused_before_anything_runs(plan, text, message):
    with pytest.raises(InputError, match=message):
        plan(text)


def test_a_workflow_in_place_of_a_study_is_named_as_such(tmp_path):
    (tmp_path / "flow.yaml").write_text(WORKFLOW)
    with pytest.raises(InputError, match="this is a workflow"):
        load_plan(tmp_path / "flow.yaml")


@pytest.mark.parametrize("path", sorted(BENCHMARKS.glob("studies/*.yaml")), ids=lambda p: p.stem)
@pytest.mark.slow
def test_a_shipped_study_loads_and_matches_its_committed_results(path):
    plan, folder = load_plan(path), BENCHMARKS / "results" / path.stem
    results = read_results(folder / "results.jsonl")
    assert results.keys() <= {trial.id for trial in plan.trials}, "its workflow has changed"
    if results:
        table = (folder / "table.md").read_text(encoding="utf-8")
        assert table == markdown(plan.study, list(results.values()))
