"""How the page and the report bear a long run, and what an open page costs the server.

    python -m benchmarks.page [--rounds 5000] [--devices 500]

The rounds are synthetic. They are put in a run's folder, which a real server then resumes, and
Debian's chromium opens its page.
"""

import argparse
import asyncio
import random
import shutil
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil
from playwright.async_api import async_playwright
from pydantic_core import to_json

from fedflock_common.models.score import Score
from fedflock_common.wire.orders import ShardSummary, Transfer
from fedflock_server.jobs.run import open_run, open_store
from fedflock_server.rpc.listener import ListenOptions
from fedflock_server.rpc.serving import serving
from fedflock_server.rpc.transport import DeviceSession
from fedflock_server.state import events
from fedflock_server.state.records import DeviceRecord, RoundRecord
from fedflock_server.state.run_state import (
    DeviceProfile,
    LinkMeasurements,
    RunState,
    TaskProgress,
)
from fedflock_server.web.document import write_report
from fedflock_server.web.site import PageOptions
from fedflock_server.workflow.reading import check_workflow

COHORT_SIZE, MODEL_BYTES = 10, 70_000
_TIMED = "async () => { const t = performance.now(); %s; document.body.offsetHeight; "
_TIMED += "return performance.now() - t; }"
ACTIONS = {
    "draw everything": "lastDrawn.clear(); await draw()",
    "move the timeline": "await showRounds(view, 1 + Math.floor(Math.random() * view.rounds))",
    "sort the fleet": "document.querySelector('th.why button').click()",
}


def synthetic_run(out, rounds, devices):
    """Returns the workflow, which has rounds left to go."""
    task = {"dataset": "digits", "model": "mlp", "selector": "random", "max_rounds": 2 * rounds}
    task["deadline_s"] = 3600
    workflow = check_workflow({"fleet": {"devices": devices}, "tasks": {"digits": task}}, {})
    with open_run(workflow, out, out) as run:
        model = run.models["digits"].versions[0].whole.data
    rng, ids = random.Random(0), workflow.fleet.ids
    paces = {id: (rng.lognormvariate(0, 0.5), rng.lognormvariate(-1, 0.8)) for id in ids}
    progress, records, now = TaskProgress("running", cluster=0, started_s=0), [], 0.0
    for number in range(1, rounds + 1):
        chosen = [
            _turn(id, *paces[id], now) for id in sorted(rng.sample(ids, min(COHORT_SIZE, devices)))
        ]
        end = max(device.finished_s for device in chosen) + 0.1
        accuracy = 0.95 - 0.85 / (1 + number / 200) + rng.gauss(0, 0.004)
        times = {"started_s": now, "finished_s": end, "validation_accuracy": accuracy}
        rest = {"cluster": 0, "probed": 0, "notes": {}, "devices": chosen}
        records.append(RoundRecord(task="digits", round=number, **times, **rest))
        progress.accuracies.append(accuracy)
        progress.durations_s.append(end - now)
        now = end
    progress.validation = Score(1000, 100, (100,) * 10, tuple(range(87, 97)))
    fleet = {id: _device(*paces[id]) for id in ids}
    state = RunState(now, 0.0, fleet, dict.fromkeys(ids, 0), 1, {"digits": progress})
    with closing(open_store(workflow, out, "wall")) as store:
        rows = [(each.task, each.round, each.model_dump_json()) for each in records]
        store._db.executemany("INSERT INTO rounds VALUES (?, ?, ?)", rows)  # in one transaction
        store._write_changes([((), to_json(state))])
        store._db.commit()
        store._checkpoints.paths("digits", rounds)[0].write_bytes(model)
    return workflow


def _turn(id, compute_s, transfer_s, now):
    return DeviceRecord(
        **{"id": id, "outcome": "accepted", "reason": "at random", "samples": 100, "setting": 0},
        **{"compute_s": compute_s, "download_s": transfer_s / 2, "upload_s": transfer_s},
        **{"loss": 1, "bytes_down": MODEL_BYTES, "bytes_up": MODEL_BYTES, "started_s": now},
        finished_s=now + compute_s + 1.5 * transfer_s,
    )


def _device(compute_s, transfer_s):
    down, up = (
        LinkMeasurements(Transfer(MODEL_BYTES, each)) for each in (transfer_s / 2, transfer_s)
    )
    shards = {"digits": ShardSummary(samples=100, seconds_per_sample=(compute_s / 100,))}
    return DeviceProfile(shards, down, up, connected=True)


def gather(transport):
    """The devices join, and one round starts, which nobody answers."""
    for id, device in list(transport.runtime.run.coordinator.state.devices.items()):
        transport.sessions[id] = DeviceSession()
        transport.runtime.tell(events.Joined(id, device.shards))


async def load_on_server(seconds):
    """Its share of a core, and how late the event loop wakes from sleeps of 20 ms."""
    delays, before = [], time.process_time()
    until = time.monotonic() + seconds
    while (start := time.monotonic()) < until:
        await asyncio.sleep(0.02)
        delays.append(1000 * (time.monotonic() - start - 0.02))
    share = (time.process_time() - before) / seconds
    return f"{share:.1%} of a core; loop late by {statistics.quantiles(delays, n=100)[98]:.0f} ms"


async def try_page(browser, name, url):
    page = await browser.new_page(viewport={"width": 1360, "height": 900})
    start = time.monotonic()
    await page.goto(url)
    await page.wait_for_selector("#accuracy .scatterlayer .trace")
    print(f"{name}: opens in {time.monotonic() - start:.1f} s")
    for action, script in ACTIONS.items():
        times = [await page.evaluate(_TIMED % script) for _ in range(9)]
        print(f"{name}: {action}: {statistics.median(times):.0f} ms")
    return page


async def measure(out, workflow, seconds):
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        with open_run(workflow, out, out) as run:
            async with serving(run, ListenOptions(page=PageOptions("127.0.0.1:0"))) as server:
                gather(server.transport)
                print(f"server, no page (99th percentile): {await load_on_server(seconds)}")
                page = await try_page(browser, "page", server.monitor.page)
                print(f"server, page open: {await load_on_server(seconds)}")
                body = await (await page.request.get(f"{server.monitor.page}/view")).body()
                every_s = await page.evaluate("view.refresh_s")
                print(f"page: a refresh is {len(body) / 1e3:.0f} kB, every {every_s:.1f} s")
                await page.close()
        start = time.process_time()
        report = write_report(out)
        size = report.stat().st_size / 1e6
        print(f"report: {size:.1f} MB, written in {time.process_time() - start:.2f} CPU-seconds")
        await try_page(browser, "report", report.as_uri())


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=5000)
    parser.add_argument("--devices", type=int, default=500)
    parser.add_argument("--seconds", type=float, default=15, help="of each look at the server")
    options = parser.parse_args()
    print(f"{psutil.cpu_count()} cores, load {psutil.getloadavg()[0]:.1f}")
    with tempfile.TemporaryDirectory() as folder:
        workflow = synthetic_run(out := Path(folder), options.rounds, options.devices)
        asyncio.run(measure(out, workflow, options.seconds))


if __name__ == "__main__":
    main()
