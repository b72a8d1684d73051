"""The page of a live server with real devices, and the report, in headless Chromium."""

import json
import re
import signal
import urllib.request

import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

import fedflock
from benchmarks.page import synthetic_run
from fedflock_server.jobs.run import open_run
from fedflock_server.web.document import write_report
from tests.processes import wait_for
from tests.sites import CLASSES, sites_workflow

pytestmark = pytest.mark.slow

TASK, CHILD = "<img src=x onerror=alert(1)>", "=1+1"
SCRIPT, FORMULA, ESCAPE = "</script><script>alert(2)</script>", "=1+1", '<b>"\x1b[2J'
SHOWN = [SCRIPT, FORMULA, '<b>"\\x1b[2J']
REASON = "<!--<script>\\x1b]0;x\\x07"
SELECTOR = """
import fedflock

class Pick(fedflock.Selector):
    def choose(self, round):
        ids = [each.id for each in round.members if each.id != "=1+1"]
        return fedflock.Choice(dict.fromkeys(ids, "<!--<script>\\x1b]0;x\\x07"))
"""
IRIS = {"dataset": "iris", "model": "mlp", "selector": "pick.py:Pick"}
WORKFLOW = {
    "fleet": {"devices": 3},
    "min_devices": 3,
    "tasks": {
        TASK: {**IRIS, "max_rounds": 100_000, "deadline_s": 600, "quorum": 1},
        CHILD: {**IRIS, "after": TASK, "max_rounds": 2},
    },
}


def assert_names_are_text(tab):
    expect(tab.locator("#fleet td.id")).to_have_count(3)
    assert sorted(tab.locator("#fleet td.id").all_text_contents()) == sorted(SHOWN)
    assert tab.locator(".task b").all_text_contents() == [TASK, CHILD]
    expect(tab.locator("#timeline .ytick", has_text=SHOWN[2])).to_have_count(1)
    expect(tab.locator("#accuracy .legendtext").first).to_contain_text("<img src=x")
    assert tab.locator("img, main script").count() == 0 and len(tab.locator("script").all()) == 3


def test_the_page_follows_a_live_run_and_shows_hostile_names_as_text(terminals, tab):
    terminals.workflow(WORKFLOW)
    (terminals.folder / "pick.py").write_text(SELECTOR)
    server = terminals.server("--page", "127.0.0.1:0")
    server.says("listening on")
    url = re.search("watch it at (.*)", server.output)[1]
    tab.goto(url)
    answers = tab.locator("#diagnosis")
    expect(answers).to_contain_text("0 of 3 have joined")

    # Without being loaded again, it follows the run.
    slow = terminals.client("a", "--name", SCRIPT, "--speed", 60)
    terminals.client("b", "--name", FORMULA), terminals.client("c", "--name", ESCAPE)
    expect(answers).to_contain_text(f"Training {TASK}")
    expect(answers).to_contain_text(f"{SCRIPT} was last in")
    expect(answers).to_contain_text("Mostly through slow compute")
    expect(answers).to_contain_text(re.compile(r"About [\d.]+ (h|days) to go"))
    expect(answers).to_contain_text(f"1 of 3 never chosen{FORMULA}.")
    expect(tab.locator("#selection")).to_contain_text(REASON)
    expect(tab.locator("#selection")).to_contain_text(re.compile(r"passed over =1\+1needs \d"))
    expect(tab.locator("#classes")).to_contain_text("versicolor")
    expect(tab.locator("#confusion .truth")).to_have_text(["setosa", "versicolor", "virginica"])
    expect(tab.locator("#device-scores")).to_contain_text("when the run ends")
    assert_names_are_text(tab)

    wait_for(lambda: len(terminals.rounds()) > 1)
    slow.signal(signal.SIGSTOP)
    expect(answers).to_contain_text("is overdue")
    expect(answers).to_contain_text(f"{TASK} is waiting for {SCRIPT}")
    rounds = len(terminals.rounds())
    tab.locator("#position").fill("1")
    expect(tab.locator("#shown")).to_contain_text(f"1 of {rounds} round")

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{url}/metrics") as reply:
        families = {f.name: f for f in text_string_to_metric_families(reply.read().decode())}
    turns = {
        each.labels["device"]: each.value for each in families["fedflock_device_rounds"].samples
    }
    assert turns == dict(zip(SHOWN, [rounds, 0, rounds], strict=True))
    done = {each.labels["task"]: each.value for each in families["fedflock_task_rounds"].samples}
    assert done == {TASK: rounds, CHILD: 0}

    printed = terminals.run("status", "out")
    assert all(name in printed for name in (*SHOWN, TASK, REASON, url))
    assert not re.search("[\x1b\x07]", printed + server.output)
    status = json.loads(terminals.run("status", "out/state/operator", "--json"))
    assert (status["live"], status["tasks"][TASK]["rounds"]) == (True, rounds)

    server.signal(signal.SIGINT)
    assert server.wait() == 130
    expect(tab.locator("#gone")).to_contain_text("The server does not answer")
    tab.goto((terminals.folder / "out/report.html").as_uri())
    expect(answers).to_contain_text("Stopped early")
    expect(tab.locator("#selection")).to_contain_text(REASON)
    assert_names_are_text(tab)


def test_a_report_shows_warnings_as_text_and_is_not_green(tmp_path, tab):
    result = fedflock.simulate(sites_workflow(tmp_path, odd="d"), tmp_path / "out")
    (odd,) = (each.device for each in result.warnings if each.kind == "badly_served")
    path = result.folder / "summary.json"
    path.write_text(path.read_text().replace(odd, SCRIPT))
    tab.goto(write_report(result.folder).as_uri())

    expect(tab.locator("#warnings")).to_contain_text(f"pumps: The model serves {SCRIPT} badly")
    expect(tab.locator("#state")).to_contain_text(re.compile(r"completed, \d warning"))
    assert tab.locator("#state.good, .task .good, .finding.good").count() == 0
    expect(tab.locator("#device-scores > span").first).to_have_text(SCRIPT)
    expect(tab.locator("#device-scores .marked")).to_have_text([SCRIPT])
    confusion = result.summary.tasks["pumps"].confusion
    expect(tab.locator("#confusion .truth")).to_have_text(list(confusion))
    cells = [str(row.get(name, "")) for row in confusion.values() for name in confusion]
    assert tab.locator("#confusion .cell").all_text_contents() == cells
    assert sorted(confusion) == sorted(CLASSES) and tab.locator("main script").count() == 0
    drawn = tab.evaluate("() => document.getElementById('losses').data.map((curve) => curve.y)")
    losses = [(each.training_loss, each.validation_loss) for each in result.rounds()]
    assert list(zip(*drawn, strict=True)) == losses
    tab.set_viewport_size({"width": 360, "height": 700})
    tab.wait_for_function("() => document.documentElement.scrollWidth <= 360")


def test_a_large_fleets_report_can_be_searched_and_fits_a_phone(tmp_path, tab):
    with open_run(synthetic_run(tmp_path, rounds=400, devices=500), tmp_path, tmp_path):
        write_report(tmp_path)
    tab.goto((tmp_path / "report.html").as_uri())
    ids = tab.locator("#fleet td.id")
    expect(ids).to_have_count(15)
    tab.locator("#more").click()
    expect(ids).to_have_count(60)
    tab.get_by_role("button", name="device", exact=True).click()
    expect(ids.first).to_have_text("device-001")
    tab.locator("#search").fill("-417")
    expect(ids).to_have_text(["device-417"])

    tab.locator("#position").fill("123")
    expect(tab.locator("#shown")).to_contain_text("123 of 400 rounds")
    expect(tab.locator("#timeline .bartext").last).to_have_text("123")

    tab.set_viewport_size({"width": 360, "height": 700})
    tab.wait_for_function("() => document.documentElement.scrollWidth <= 360")
