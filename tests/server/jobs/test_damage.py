"""Every file of a run is damaged in turn. The run then goes on rightly, warns, or is refused."""

import json
import shutil
import tarfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import fedflock
from fedflock.simulation.simulator import simulate
from fedflock_common.errors import InputError
from fedflock_common.tensors.integrity import find_damage, with_digest
from fedflock_common.tensors.weights import decode, encode
from fedflock_server.jobs.backup import back_up
from fedflock_server.jobs.starting_weights import read_weights
from fedflock_server.jobs.store import Store
from fedflock_server.web.folder import RunFolder
from tests.damage import DAMAGES, contents, each_damage
from tests.server.coordinator.world import workflow

pytestmark = pytest.mark.slow

ROUNDS = 4
RELEASED = Path(__file__).parents[2] / "compatibility/stored/0.1.0/files.tar.xz"
half_zeroed = DAMAGES["second half zeroed"]


def train(out, rounds=ROUNDS + 1):
    task = {"max_rounds": rounds, "server_optimizer": "fedadam", "codec": "none"}
    return simulate(workflow({"a": task}, devices=2), out, out.parent, report=False)


def weights(out):
    return decode((out / "models/a.safetensors").read_bytes())


def checkpoint(out, name):
    return out / "state/checkpoints" / f"61-{name}.safetensors"


def damage_warning(summary):
    return next((each.text for each in summary.warnings if each.kind == "damaged_checkpoint"), None)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A finished run; the same with no exported models, as in mid-run; and one round later."""
    folder = tmp_path_factory.mktemp("runs")
    train(folder / "finished", ROUNDS)
    shutil.copytree(folder / "finished", folder / "later")
    train(folder / "later")
    shutil.copytree(
        folder / "finished", folder / "stopped", ignore=shutil.ignore_patterns("*models")
    )
    return folder


@pytest.fixture
def out(runs, tmp_path):
    return shutil.copytree(runs / "stopped", tmp_path / "out")


@each_damage
@pytest.mark.parametrize("kind", ["finished", "stopped"])
def test_no_damage_erases_a_round_or_changes_the_model_silently(runs, tmp_path, kind, damage):
    lines, refused = (runs / kind / "rounds.jsonl").read_bytes(), []
    for number, name in enumerate(contents(runs / kind)):
        out = shutil.copytree(runs / kind, tmp_path / str(number))
        damage(out / name)
        before = contents(out)
        try:
            RunFolder(out).view()
        except InputError as error:
            assert name.name in str(error)
        try:
            summary = train(out)
        except InputError as error:
            assert name.name in str(error) and contents(out) == before
            refused.append(name.name)
            continue
        assert (out / "rounds.jsonl").read_bytes().startswith(lines), name
        assert summary.tasks["a"].rounds == ROUNDS + 1
        if warning := damage_warning(summary):
            assert name.name in warning
        else:
            np.testing.assert_equal(weights(out), weights(runs / "later"), str(name))
    assert refused == ["run.db"]


def test_any_page_of_the_database_that_is_zeroed_is_noticed_or_was_unused(runs, tmp_path):
    def read(folder):
        with closing(Store(folder)) as store:
            store.republish(RunFolder(runs / "finished").summary())
            return store.settings(), store.state(), (folder / "rounds.jsonl").read_bytes()

    whole, refusals = (runs / "finished/state/run.db").read_bytes(), 0
    expected = read(shutil.copytree(runs / "finished", tmp_path / "intact"))
    for start in range(0, len(whole), 4096):
        out = shutil.copytree(runs / "finished", tmp_path / str(start))
        (out / "state/run.db").write_bytes(whole[:start] + bytes(4096) + whole[start + 4096 :])
        try:
            assert read(out) == expected
        except InputError as error:
            refusals += "run.db is damaged" in str(error)
    assert refusals >= 9  # the schema, and four tables with an index each


@pytest.mark.parametrize("kept", ["summary.json", "rounds.jsonl", "models", "state/checkpoints"])
def test_any_result_without_a_database_keeps_a_folder_from_being_new(runs, tmp_path, kept):
    source, out = runs / "finished" / kept, tmp_path / "out"
    (out / kept).parent.mkdir(parents=True)
    (shutil.copytree if source.is_dir() else shutil.copy)(source, out / kept)
    before = contents(out)
    with pytest.raises(InputError, match=r"holds .* but .*run\.db is missing\. Nothing was"):
        train(out)
    assert contents(out) == before


def test_a_users_own_models_do_not_make_a_folder_a_run(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/mine.safetensors").write_bytes(encode({"weight": np.ones(3)}))
    Store(tmp_path).close()


def test_an_older_database_is_refused_and_the_message_names_a_model_to_go_on_from(runs, tmp_path):
    out = shutil.copytree(runs / "later", tmp_path / "out")
    shutil.copy(runs / "finished/state/run.db", out / "state")
    with pytest.raises(InputError, match=r"holds 5 rounds of a, but .* knows of only 4") as refusal:
        train(out)
    named = str(refusal.value).split("`weights: ")[1].rstrip("`")
    np.testing.assert_equal(read_weights(named, out).tensors, weights(runs / "later"))


def test_a_damaged_checkpoint_gives_way_to_the_one_before_and_the_warning_stays(out):
    earlier = decode(checkpoint(out, ROUNDS - 1).read_bytes())
    half_zeroed(checkpoint(out, ROUNDS))
    assert "the model of round 3 takes its place" in damage_warning(train(out, ROUNDS))
    np.testing.assert_equal(weights(out), earlier)
    train(out, ROUNDS + 2)
    assert damage_warning(train(out, ROUNDS + 3))


def test_with_no_intact_checkpoint_the_run_stops_and_keeps_its_rounds(out):
    lines = (out / "rounds.jsonl").read_bytes()
    for path in (out / "state/checkpoints").iterdir():
        half_zeroed(path)
    with pytest.raises(InputError, match="is damaged, and no earlier checkpoint is intact"):
        train(out)
    assert (out / "rounds.jsonl").read_bytes() == lines


def test_an_intact_file_of_another_round_is_not_taken_for_the_checkpoint(out):
    shutil.copy(checkpoint(out, ROUNDS - 1), checkpoint(out, ROUNDS))
    assert damage_warning(train(out))


@each_damage
def test_a_damaged_model_neither_predicts_nor_starts_a_run(runs, tmp_path, damage):
    out = shutil.copytree(runs / "finished", tmp_path / "out")
    damage(out / "models/a.safetensors")
    with pytest.raises(InputError):
        fedflock.load_model(out, "a")
    with pytest.raises(InputError):
        read_weights("models/a.safetensors", out)


def test_one_changed_bit_fails_the_digest_and_whole_tensors_of_zeros_are_no_damage():
    tensors = {"a": np.ones(301, np.float32), "b": np.zeros(999, np.float32), "c": np.ones(9)}
    released = encode(tensors, {"layout": "{}"})
    stored = b"".join(with_digest(released))
    assert (find_damage(released), find_damage(stored)) == (None, None)
    assert find_damage(stored[:-1] + b"\x01") == "it does not match its digest"


@pytest.fixture
def released(tmp_path):
    with tarfile.open(RELEASED) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@each_damage
def test_a_released_run_whose_write_ahead_log_is_damaged_is_refused(released, damage):
    damage(released / "killed/state/run.db-wal")
    before = contents(released / "killed")
    with pytest.raises(InputError, match=r"without run\.db-wal"):
        Store(released / "killed")
    assert contents(released / "killed").items() >= before.items()


def test_a_backup_of_a_released_run_has_the_rounds_in_its_write_ahead_log(released):
    lines = (released / "killed/rounds.jsonl").read_bytes()
    assert back_up(released / "killed", released / "copy") >= len(lines.splitlines()) > 0
    assert (released / "copy/rounds.jsonl").read_bytes().startswith(lines)
    assert not list((released / "copy").rglob("*-wal"))


def test_a_released_checkpoint_that_is_half_zeroed_is_restored_or_refused(released):
    def load(run):
        rounds = json.loads((run / "summary.json").read_text())["tasks"]["faults"]["rounds"]
        for path in run.glob("state/checkpoints/*"):
            half_zeroed(path)
        with closing(Store(run)) as store:
            return store.checkpoint("faults", rounds)

    exported = released / "finished/models/faults.safetensors"
    assert load(released / "finished").model == exported.read_bytes()
    with pytest.raises(InputError, match="is damaged, and no earlier checkpoint"):
        load(released / "killed")
    half_zeroed(exported)
    with pytest.raises(InputError, match="one run of zeros"):
        fedflock.load_model(released / "finished", "faults")
