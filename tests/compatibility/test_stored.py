"""What a release stored opens whole with today's code."""

import csv
import json

import pytest

import fedflock
from tests.compatibility import fleets

pytestmark = pytest.mark.slow

RUNS = ("killed", "simulated", "finished")


def narrowed(value, like):
    """`value` without the keys that `like` lacks, since later releases may add keys."""
    if isinstance(value, dict) and isinstance(like, dict):
        return {key: narrowed(value[key], like[key]) for key in like if key in value}
    if isinstance(value, list) and isinstance(like, list) and len(value) == len(like):
        return [narrowed(*pair) for pair in zip(value, like, strict=True)]
    return value


def nearly(value, tolerance):
    """Floats may differ between processors and versions of torch. All else must be equal."""
    if isinstance(value, dict):
        return {key: nearly(each, tolerance) for key, each in value.items()}
    return pytest.approx(value, rel=tolerance, abs=1e-5) if isinstance(value, float) else value


def lines(folder):
    return (folder / "rounds.jsonl").read_bytes().splitlines()


def assert_went_on(terminals, run, earlier):
    task = terminals.summary(run)["tasks"]["faults"]
    assert task["status"] == "completed"
    assert 0 < len(earlier) < task["max_rounds"]
    assert lines(terminals.folder / run)[: len(earlier)] == earlier
    numbers = [each["round"] for each in terminals.rounds(run)]
    assert numbers == list(range(1, task["max_rounds"] + 1))


def assert_shows(status, released):
    """Estimates and wording may improve, so they are left out."""
    facts = {key: released[key] for key in released.keys() - {"diagnosis", "remaining_s", "format"}}
    for task in facts["tasks"].values():
        del task["remaining_s"]
    assert facts["devices"]
    assert narrowed(status, facts) == facts


@pytest.mark.parametrize("run", RUNS)
def test_status_shows_what_the_release_showed(release, stored, terminals, run):
    status = fleets.read_stopped_status(terminals, run)

    assert_shows(status, release.read("expected.json")["status"][run])


@pytest.mark.parametrize("run", RUNS)
def test_the_report_is_written_and_names_every_device(release, stored, terminals, run):
    terminals.run("report", run)

    report = (stored / run / "report.html").read_text()
    devices = release.read("expected.json")["status"][run]["devices"]
    assert [each["id"] for each in devices if f'"{each["id"]}"' not in report] == []


def test_a_killed_server_resumes_with_its_devices_credentials(stored, terminals):
    earlier, before = lines(stored / "killed"), terminals.summary("killed")
    (stored / "killed/rounds.jsonl").unlink()  # so that the rounds must come from run.db

    server = fleets.start_server(terminals, "killed.yaml", "killed")
    devices = [fleets.start_device(terminals, name, ["faults"]) for name in ("pump", "fan")]

    assert [each.wait() for each in (server, *devices)] == [0, 0, 0]
    assert_went_on(terminals, "killed", earlier)
    later = terminals.rounds("killed")[len(earlier) :]
    assert {device["id"] for each in later for device in each["devices"]} <= {"pump", "fan"}
    assert later[0]["started_s"] >= json.loads(earlier[-1])["started_s"]
    sent_since = sum(device["bytes_up"] for each in later for device in each["devices"])
    assert terminals.summary("killed")["bytes_up"] >= before["bytes_up"] + sent_since


def test_the_stored_keys_admit_and_refuse_as_before(stored, terminals):
    operator = (stored / "killed/state/operator").read_bytes()
    (stored / "operator").write_bytes(operator)  # the server writes its own anew
    server = fleets.start_server(terminals, "killed.yaml", "killed")

    revoked = fleets.start_device(terminals, "sold", ["faults"])
    late = ("--join-file", "invite-expired")
    too_late = fleets.start_device(terminals, "late", ["faults"], *late, table="fan")
    fleets.start_device(terminals, "mill", ["faults"], "--join-file", "invite-open", table="fan")

    assert revoked.wait() == 1 and "revoked" in revoked.output
    assert too_late.wait() == 1 and "expired" in too_late.output
    server.says("mill")
    listed = terminals.run("devices", "operator", "--server", terminals.address)
    states = dict(line.split()[:2] for line in listed.splitlines() if len(line.split()) > 1)
    assert (states["pump"], states["fan"], states["sold"]) == ("away", "away", "revoked")
    assert "mill" in states and "late" not in states


def test_a_simulation_goes_on_as_it_would_have_in_the_release(release, stored, terminals):
    earlier = lines(stored / "simulated")

    terminals.run("simulate", "simulated.yaml", "--out", "simulated", before=fleets.one_thread)

    assert_went_on(terminals, "simulated", earlier)
    later = terminals.rounds("simulated")[len(earlier) :]
    expected = release.read("expected.json")["continuation"].values()
    for ours, theirs in zip(later, expected, strict=True):
        assert [each["id"] for each in ours["devices"]] == [
            each["id"] for each in theirs["devices"]
        ]
        losses = [[each["loss"] for each in one["devices"]] for one in (ours, theirs)]
        assert losses[0] == pytest.approx(losses[1], rel=1e-3)
        scores = {key: theirs[key] for key in theirs if key.startswith(("validation_", "test_"))}
        assert narrowed(ours, scores) == nearly(scores, 1e-3)
        assert narrowed(ours["notes"], theirs["notes"]) == nearly(theirs["notes"], 1e-3)


def test_a_finished_run_that_is_opened_again_keeps_its_rounds_and_scene(release, stored, terminals):
    earlier = lines(stored / "finished")
    (stored / "finished/summary.json").unlink()  # so that it must come from run.db
    where = ("--listen", terminals.address, "--page", "off", "--keys", "killed/state/keys")

    terminals.run("server", "finished.yaml", "--out", "finished", *where)

    assert lines(stored / "finished") == earlier
    status = fleets.read_stopped_status(terminals, "finished")
    assert_shows(status, release.read("expected.json")["status"]["finished"])


@pytest.mark.parametrize("task", ["faults", "wear"])
def test_a_model_predicts_what_it_did_in_the_release(release, stored, terminals, task):
    expected = [_parsed(row) for row in release.read("expected.json")["predictions"][task]]

    printed = [_parsed(row) for row in fleets.read_predictions(terminals, task)]
    with (stored / "new.csv").open() as table:
        answers = fedflock.load_model(stored / "finished", task).predict([*csv.DictReader(table)])

    assert len(expected) == 6
    for row, answer, released in zip(printed, answers, expected, strict=True):
        assert row == nearly(released, 1e-4)
        assert answer.value == nearly(released["prediction"], 1e-4)
        chances = {key[2:-1]: released[key] for key in released if key.startswith("p(")}
        assert answer.probabilities == nearly(chances, 1e-4)


def _parsed(row):
    return {key: text if text.isalpha() else float(text) for key, text in row.items()}
