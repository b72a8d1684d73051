"""The workflow file as people save and type it."""

import pytest

from fedflock_common.errors import InputError
from fedflock_server.workflow import load_workflow
from fedflock_server.workflow.reading import parse_overrides

SMALL = "tasks:\n  a:\n    dataset: iris\n    model: mlp\n"
CLEAN = """\
# Größe
scheduler: heft
layers: false
tasks:
  a:
    dataset: iris
    model: mlp
    selector: fedcsga
    target_accuracy: 0.821
    max_rounds: 10
    training: {learning_rate: 0.001}
  b: {dataset: iris, model: mlp, after: [a], quorum: 0.5}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text, *flags):
        path = tmp_path / "flow.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_workflow(path.relative_to(tmp_path), parse_overrides(flags))

    return load


@pytest.fixture
def error_of(load):
    def error_of(text, *flags):
        with pytest.raises(InputError) as caught:
            load(text, *flags)
        return str(caught.value)

    return error_of


def test_a_valid_file_loads_with_its_defaults(load):
    a, b = load(CLEAN).tasks.values()
    assert (a.target_accuracy, a.max_rounds, a.training[0].learning_rate) == (0.821, 10, 0.001)
    assert (a.selector.name, b.selector.name, b.after) == ("fedcsga", "adaptive", ["a"])
    assert (a.codec, b.codec) == ("none", "auto")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "  \n\n"])
def test_encodings_and_line_ends_make_no_difference(load, encoding, newline):
    mark = "\ufeff" if encoding == "utf-16-be" else ""
    assert load((mark + CLEAN).replace("\n", newline).encode(encoding)) == load(CLEAN)


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("heft", "HEFT"),
        ("iris", "Iris"),
        ("mlp", "'MLP '"),
        ("fedcsga", "FedCSGA"),
        ("fedcsga", "{name: FedCSGA}"),
        ("false", "No"),
        ("false", "FALSE"),
        ("0.001", "1e-3"),
        ("0.001", "1E-03"),
        ("0.001", ".001"),
        ("0.821", "82.1%"),
        ("0.821", "82.1 %"),
        ("0.5", "50%"),
        ("10", "010"),
        ("10", "1e1"),
        ("10", "'10'"),
        ("[a]", "a"),
        ("{learning_rate: 0.001}", "[{learning_rate: 0.001}]"),
        ("layers: false", "fleet:\nsimulation:"),
        ("quorum: 0.5", "training: "),
        ("# Größe", "---"),
    ],
)
def test_other_spellings_make_no_difference(load, clean, typed):
    assert load(CLEAN.replace(clean, typed)) == load(CLEAN)


@pytest.mark.parametrize("name", ["no", "1", "01", "2024-01-31", "with space", "größe"])
def test_a_task_keeps_the_name_that_was_typed(load, name):
    text = f"tasks:\n  b: &b {{dataset: iris, model: mlp, after: {name}}}\n"
    assert list(load(f"{text}  {name}: {{<<: *b, after: []}}").tasks) == [name, "b"]


def test_of_merged_mappings_the_first_wins_and_own_keys_win_over_all(load):
    merged = "    <<: [{max_rounds: 1, dataset: wine}, {max_rounds: 2, test_rounds: 3}]"
    task = load(SMALL + merged).tasks["a"]
    assert (task.dataset, task.max_rounds, task.test_rounds) == ("iris", 1, 3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("max_round: 3", "tasks.a: unknown key 'max_round'; did you mean 'max_rounds'?"),
        ("Max_Rounds: 3", "tasks.a: unknown key 'Max_Rounds'; did you mean 'max_rounds'?"),
        ("max_rounds: 0", "tasks.a.max_rounds: input should be greater than or equal to 1 (got 0)"),
        ("max_rounds: true", "tasks.a.max_rounds: expected a number, not true"),
        ("max_rounds: yes", "tasks.a.max_rounds: input should be a valid integer"),
        ("max_rounds: 1,000", "tasks.a.max_rounds: input should be a valid integer"),
        ("deadline_s: 1:30", "tasks.a.deadline_s: input should be a valid number"),
        ("clip_norm: 1e999", "tasks.a.clip_norm: input should be a finite number"),
        ("target_accuracy: true", "tasks.a.target_accuracy: expected a number, not true"),
        ("target_accuracy: 0,82", "tasks.a.target_accuracy: input should be a valid number"),
        ("target_accuracy: 82", "tasks.a.target_accuracy: write it as a fraction or a percentage"),
        ("target_accuracy: 120%", "tasks.a.target_accuracy: input should be less than or equal"),
        ("training: {epoch: 2}", "tasks.a.training: unknown key 'epoch'; did you mean 'epochs'?"),
        ("training: [{}, {epochs: 0}]", "tasks.a.training.1.epochs: input should be greater"),
        ("training: 5", "tasks.a.training: expected a mapping of keys to values, not 5"),
        ("selector: fedmx", "tasks.a.selector: unknown selector 'fedmx'; did you mean 'fedmix'?"),
        ("selector: {name: fedcsga, decay: -1}", "tasks.a.selector.decay: input should be greater"),
        ("selector: {decay: 1}", "tasks.a.selector: give the selector's name"),
        ("selector: mine.py:Mine", "tasks.a.selector: there is no file"),
        ("after: A", "tasks.a.after: unknown task 'A'; did you mean 'a'?"),
        ("after: a", "tasks.a.after: these tasks wait for each other: a -> a"),
        ("model: mlp", "the key 'model' is given twice"),
        ("after:\tb", "found a tab; use spaces"),
        ("max_rounds:", "tasks.a.max_rounds: has no value"),
        ("after: *b", "found undefined alias 'b'"),
        ("after: [b", "while parsing a flow sequence from line 5"),
        ('after: "\\UFFFFFFFF"', "a number here is out of range"),
        ('after: "\\ud800"', "half of a surrogate pair is no character"),
        ('"\\e[2J": 1', "tasks.a: unknown key '\\x1b[2J'"),
        ("[a]: 1", "a key must be plain text"),
        ("<<: 1", "only mappings can be merged"),
    ],
)
def test_an_error_gives_file_line_and_key(error_of, line, message):
    assert error_of(f"{SMALL}    {line}").startswith(f"flow.yaml:5: {message}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", ": expected a YAML mapping with `tasks`"),
        ("seed: 1", ": tasks: is required"),
        ("tasks: {}", ":1: tasks: dictionary should have at least 1 item"),
        ("tasks:\n  - a", ":1: tasks: expected a mapping of keys to values"),
        ("seed:\xa01\n" + SMALL, ":2: found a no-break space"),
        ("tasks:\n\ta:", ":2: found a tab; use spaces"),
        ("tasks:\n  a:\n    dataset: iris", ":2: tasks.a.model: is required"),
        (SMALL.replace("mlp", "lenet"), ":4: tasks.a.model: lenet takes images"),
        (SMALL.replace("iris", "irs"), ":3: tasks.a.dataset: unknown dataset 'irs'; did you mean"),
        (
            SMALL.replace(" a:", " ../a:"),
            ":2: tasks.../a: a task's name is printable, has no slash",
        ),
        (SMALL + "  A: {dataset: iris, model: mlp}", ":1: tasks: two tasks are named 'a' but for"),
        (SMALL + "fleet:\n  partition: natural", ":6: fleet.partition: natural needs subjects"),
        (SMALL + "fleet:\n  links:\n  - lte\n  - wfi", ":8: fleet.links.1: unknown link preset"),
        (SMALL + "fleet: {links: {uplink: {trace: ~nobody-here/x}}}", ":5: fleet.links.uplink"),
        (SMALL + f"fleet: {{links: {{uplink: {{trace: {'x' * 300}}}}}}}", ":5: fleet.links.uplink"),
        (SMALL + "---\n" + SMALL, ":5: expected a single document"),
        (CLEAN.encode("latin-1"), ": not UTF-8 text at offset 4"),
        (SMALL.encode("utf-16-le"), ": not UTF-8 text at offset 1"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_fault_of_the_whole_file_is_named(error_of, text, message):
    assert error_of(text).startswith(f"flow.yaml{message}")


def test_a_cycle_is_spelled_out(error_of):
    tasks = (f"  {a}: {{dataset: iris, model: mlp, after: {b}}}\n" for a, b in ("ac", "ba", "cb"))
    assert error_of("tasks:\n" + "".join(tasks)).endswith("each other: a -> b -> c -> a")


def test_several_faults_are_listed_at_once(error_of):
    lines = error_of(f"{SMALL}    quorum: 0\nseed: -1").splitlines()
    assert [line.split(": ")[:2] for line in lines] == [
        ["flow.yaml:5", "tasks.a.quorum"],
        ["flow.yaml:6", "seed"],
    ]


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    for path, cause in ((tmp_path / "no.yaml", "No such file"), (tmp_path, "Is a directory")):
        with pytest.raises(InputError, match=f"{path.name}: {cause}"):
            load_workflow(path)


def test_a_python_tag_runs_no_code(error_of, tmp_path):
    error_of(f"{SMALL}seed: !!python/object/apply:os.mkdir [made]")
    assert not (tmp_path / "made").exists()


LAUGHS = "".join(f"k{n + 1}: &k{n + 1} [{f'*k{n}, ' * 9}]\n" for n in range(12))
MANY_TASKS = "".join(f"  t{n}: {{dataset: iris, model: mlp}}\n" for n in range(64))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("#" * (2**20 + 1), "larger than the limit of 1 MiB", id="size"),
        pytest.param("a: " + "[" * 100_000, "nested deeper than the limit of 32", id="nesting"),
        pytest.param("a: &a [*a]", "nested deeper than the limit of 32", id="alias to itself"),
        pytest.param("k0: &k0 x\n" + LAUGHS, "limit of 50,000 values", id="aliases"),
        pytest.param(
            f"k0: &k0 {'x' * 999}\n{LAUGHS}", "1 MiB, aliases included", id="aliased text"
        ),
        pytest.param("seed: " + "9" * 5000, "limit of 1,000 characters", id="long number"),
        pytest.param(SMALL + MANY_TASKS, "at most 64 items", id="tasks"),
    ],
)
def test_a_file_over_a_size_limit_is_refused(error_of, text, message):
    assert message in error_of(text)


def test_set_reaches_any_key_and_the_last_one_wins(load):
    flags = ["tasks.a.max_rounds=1", "tasks.*.max_rounds=2", "tasks.a.max_rounds=3"]
    flags += ["tasks.a.selector.decay=1e-2", "tasks.b.selector.patience=9"]
    workflow = load(CLEAN, *flags, "fleet.links=[wifi, lte]", "tasks.a.target_accuracy=")
    a, b = workflow.tasks.values()
    assert (a.max_rounds, b.max_rounds, a.target_accuracy) == (3, 2, None)
    assert (a.selector.method.decay, b.selector.method.patience) == (0.01, 9)
    assert [link.preset for link in workflow.fleet.links] == ["wifi", "lte"]


def test_set_reaches_the_options_of_every_kind_of_method(load):
    text = SMALL + "    work_plan: Equal\n"
    (task,) = load(
        text, "tasks.a.work_plan.samples=5", "tasks.*.server_optimizer.momentum=0.9"
    ).tasks.values()
    assert (task.work_plan.name, task.work_plan.method.samples) == ("equal", 5)
    assert (task.server_optimizer.name, task.server_optimizer.method.momentum) == ("fedavg", 0.9)


def test_set_on_one_task_spares_another_that_shares_the_value(load):
    tasks = load(CLEAN, "tasks.*.training={epochs: 2}", "tasks.a.training.epochs=5").tasks
    assert [task.training[0].epochs for task in tasks.values()] == [5, 2]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("seed", "--set seed: write KEY=VALUE"),
        ("sede=1", "--set sede: unknown key 'sede'; did you mean 'seed'?"),
        ("flet.devices=1", "--set flet.devices: unknown key 'flet'; did you mean 'fleet'?"),
        ("tasks.aa.quorum=1", "--set tasks.aa.quorum: unknown task 'aa'; did you mean 'a'?"),
        ("tasks.*.max_rounds=0", "--set tasks.*.max_rounds: tasks.a.max_rounds: input should be"),
        ("scheduler.name=ppo", "--set scheduler.name: scheduler has no keys here"),
        ("tasks.a.server_optimizer=fedadm", "unknown server optimizer 'fedadm'; did you mean"),
        ("seed=[", "--set seed:1: while parsing"),
        pytest.param("a." * 5000 + "a=1", "nested deeper than the limit of 32", id="deep"),
    ],
)
def test_an_error_in_a_set_names_the_flag(error_of, flag, message):
    assert message in error_of(CLEAN, flag)


def test_a_selectors_memory_is_not_offered_as_an_option(load):
    options = "choose from: balance, borrow, coverage, momentum, overlap, patience, work$"
    with pytest.raises(InputError, match=options):
        load(CLEAN, "tasks.b.selector.lifetime=9")
