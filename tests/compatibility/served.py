"""Describes what a running server shows and writes, in the form that `surface` uses."""

import http.client
import re
from contextlib import closing

from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility import fleets

AREAS = ("routes", "metrics", "json")

_WORKFLOW = {
    "fleet": {"devices": 1},
    "tasks": {
        "faults": {
            "dataset": fleets.classes(),
            "model": "mlp",
            "max_rounds": 100_000,
            **fleets.PATIENT,
        }
    },
}
_NEEDS_A_SENSOR = "fedflock_device_temperature_celsius"


def describe(terminals, **options):
    terminals.workflow(_WORKFLOW)
    fleets.write_table(terminals.folder / "pump.csv", 63, seed=1)
    server = fleets.start_server(terminals, "workflow.yaml", "out", page="127.0.0.1:0", **options)
    paced = ("--join-file", "invite", "--speed", 200)
    fleets.start_device(terminals, "pump", ["faults"], *paced, **options)
    fleets.wait_for_rounds(terminals, server, "out", 6)

    page = re.search(r"http://(127\.0\.0\.1:\d+)", server.output)[1]
    answers = {route: _get(page, route) for route in ("/", "/view", "/rounds/2", "/metrics")}
    status = fleets.read_status(terminals, "out", **options)
    assert status["live"]
    return {
        "routes": {route: facts for route, (facts, _) in answers.items()},
        "metrics": _metrics(answers["/metrics"][1]),
        "json": {
            **_keys("summary.json", terminals.summary()),
            **_keys("rounds.jsonl", terminals.rounds()),
            **_keys("status", status),
        },
    }


def _get(page, route):
    with closing(http.client.HTTPConnection(page)) as connection:
        connection.request("GET", route)
        answer = connection.getresponse()
        facts = [f"answers {answer.status}", f"gives {answer.headers.get_content_type()}"]
        return facts, answer.read().decode()


def _metrics(text):
    found = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            labels = ",".join(f"{key}={value}" for key, value in sorted(sample.labels.items()))
            found.setdefault(sample.name, [f"is a {family.type}"]).append(f"{{{labels}}}")
    found.pop(_NEEDS_A_SENSOR, None)
    return found


def _keys(path, value):
    """The keys of every object, by its path. The items of a list share one path."""
    found = {path: list(value)} if isinstance(value, dict) else {}
    inner = [(f"{path}.{key}", value[key]) for key in found.get(path, ())]
    inner += [(path, item) for item in value] if isinstance(value, list) else []
    for where, each in inner:
        for subject, keys in _keys(where, each).items():
            found.setdefault(subject, []).extend(keys)
    return found
