"""A real server and devices, each in a network namespace, on links shaped with real tc."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
import yaml

from tests import netns

pytestmark = pytest.mark.slow

# So slow that an upload of 70 kB takes seconds, and a crowded processor hardly shows.
UPLINKS = {"slow": 200_000, "slower": 150_000}
ROUNDS = 2
WORKFLOW = {
    "join_wait_s": 200,
    "fleet": {"devices": len(UPLINKS)},
    "tasks": {
        "digits": {
            "dataset": "digits",
            "model": "mlp",
            "selector": "random",
            "quorum": 1,
            "deadline_s": 100,
            "max_rounds": ROUNDS,
        }
    },
}


def test_the_server_measures_uploads_as_bytes_over_the_shaped_rate(tmp_path):
    netns.require_namespaces()
    workflow, invite, out = tmp_path / "flow.yaml", tmp_path / "invite", tmp_path / "out"
    workflow.write_text(yaml.safe_dump(WORKFLOW))

    with ExitStack() as stack:

        def launch(host, *arguments, **options):
            command = host.command(sys.executable, "-m", "fedflock", *arguments)
            environment = {**os.environ, "OMP_NUM_THREADS": "1"}
            process = stack.enter_context(subprocess.Popen(command, env=environment, **options))
            stack.callback(process.kill)
            return process

        hub, *hosts = stack.enter_context(netns.network(len(UPLINKS)))
        where = ["--listen", f"{hub.address}:7461", "--invite-file", invite, "--out", out]
        server = launch(hub, "server", workflow, *where)
        for host, (name, rate) in zip(hosts, UPLINKS.items(), strict=True):
            link = f"{{uplink: {rate}bit, downlink: 5Mbit}}"
            assert launch(host, "shaper", "--link", link, stdout=subprocess.PIPE).stdout.readline()
            launch(
                host, "client", "--join-file", invite, "--name", name, "--state", tmp_path / name
            )
        assert server.wait(280) == 0

    rounds = [json.loads(line) for line in (out / "rounds.jsonl").read_text().splitlines()]
    for name, rate in UPLINKS.items():
        errors = netns.upload_errors(rounds, name, rate)
        assert len(errors) == ROUNDS and max(errors) < 0.15, (name, errors)
