"""The shaper on a kernel that has netem: Debian's user-mode-linux. Run `make test-netem`.

The guest sees this machine's files read-only, and has no network interface that leads out of it.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from pytest import approx

from tests.compose.engine import ROOT, unavailable

pytestmark = pytest.mark.timeout(900)

INIT = """#!/bin/sh
export PATH=/usr/sbin:/usr/bin:/sbin:/bin PYTHONPATH={path}
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /run
mkdir /run/lib && ln -s /usr/lib/uml/modules /run/lib/modules
modprobe -d /run -a bridge veth ifb sch_tbf sch_htb sch_netem sch_ingress cls_u32 act_mirred
cd {root} && {python} -m tests.netem.measure
echo o > /proc/sysrq-trigger
sleep 60
"""


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:  # the guest has its own /dev and /run
        yield Path(name)


@pytest.fixture(scope="module")
def figures(folder):
    if not (shutil.which("linux.uml") and Path("/sbin/modprobe").exists()):
        unavailable("it needs Debian's user-mode-linux, kmod and iproute2")
    values = {"path": os.environ.get("PYTHONPATH", ""), "root": ROOT, "python": sys.executable}
    init = folder / "init"
    init.write_text(INIT.format(**{key: shlex.quote(str(each)) for key, each in values.items()}))
    init.chmod(0o755)
    command = ["timeout", "-k", "5", "800", "linux.uml", "mem=1G", "quiet", f"uml_dir={folder}"]
    command += ["rootfstype=hostfs", "rootflags=/", "ro", f"init={init}"]
    command += ["con=null", "con0=null,fd:1"]
    # In a session of its own, since it signals its whole process group when it ends.
    guest = subprocess.run(
        command, input="", capture_output=True, text=True, start_new_session=True
    )
    found = re.search("figures: (.*)", guest.stdout)
    assert found, guest.stdout + guest.stderr
    print(found[0])
    return json.loads(found[1])


@pytest.mark.parametrize("preset, expected", [("lte", 60), ("3g", 150), ("satellite", 600)])
def test_the_round_trip_is_twice_the_delay(figures, preset, expected):
    assert figures[f"{preset} round trip"] == approx(expected, rel=0.1, abs=15)


def test_a_download_by_satellite_loses_no_acks(figures):
    assert figures["satellite ACKs dropped"] == 0


@pytest.mark.parametrize("figure, mbit", [("down", 15), ("up", 2)])
def test_a_long_delay_leaves_the_rate_as_it_is(figures, figure, mbit):
    """The guest reaches only part of a rate, with or without a delay, so the two are compared."""
    assert 0.75 * figures[f"undelayed {figure}"] < figures[f"satellite {figure}"] < 1.15 * mbit


def test_outages_and_changes_work_beside_a_delay(figures):
    assert 0.7 < figures["outage"] < 3
    assert figures["changed rate"] == approx(1, rel=0.15)
