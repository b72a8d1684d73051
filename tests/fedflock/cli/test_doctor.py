"""`fedflock doctor`, against a real server, and with stand-ins for builds of torch that fail."""

import re
import sys
from functools import partial

import numpy as np
import pytest

from fedflock_client.doctor.torch_checks import check_torch

pytestmark = pytest.mark.slow

MODEL = """
from torch import nn
def build(shape, outputs):
    return nn.Linear({}, outputs)
"""
ILLEGAL = """
import os, resource, signal
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
os.kill(os.getpid(), signal.SIGILL)
"""


def findings(output):
    """The level and the text, with its further lines, by subject."""
    found = {}
    for level, subject, text in re.findall(r"^(\w+) +(\w+) +(.*(?:\n .*)*)", output, re.MULTILINE):
        found.setdefault(subject, []).append(f"{level}: {' '.join(text.split())}")
    return found


def use_torch_in(folder):
    sys.path.insert(0, str(folder))  # children inherit it
    sys.modules["torch"] = None


@pytest.mark.parametrize(
    "source, cause",
    [
        ("raise OSError('libcudnn.so.9: cannot open')", "OSError: libcudnn.so.9"),
        ("__version__ = '1.13.1'", "1.13.1 is older than 2.2"),
    ],
)
def test_a_torch_that_cannot_serve_is_named(source, cause, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    (finding,) = check_torch()
    assert finding.level == "fail" and cause in finding.text and "install.sh" in finding.remedy


def test_the_other_checks_go_on_when_torch_kills_its_process(terminals):
    folder = terminals.folder
    (folder / "torch.py").write_text(ILLEGAL)
    (folder / "model.py").write_text(MODEL.format(2))
    (folder / "good.csv").write_text("a;label\n1,5;x\n2,5;y\n3,5;\n")
    (folder / "named.csv").write_text("a,fault\n1,x\n2,y\n")
    (folder / "empty.csv").write_text("\n\n")
    data = [f"--data={name}={name}.csv" for name in ("good", "named", "empty", "absent")]
    broken = partial(use_torch_in, folder)
    found = findings(
        terminals.run("doctor", *data, "--model=model.py:build", before=broken, status=1)
    )
    assert re.match("FAIL: it died of an illegal instruction.* -> install another", *found["torch"])
    good, left_out, named, empty, absent = found["data"]
    assert re.match("ok: good: 2 samples of .*x.*y", good)
    assert left_out.startswith("warn") and "without a label" in left_out
    assert named.startswith("warn") and "once this device has joined" in named
    assert empty.startswith("FAIL") and "empty.csv" in empty
    assert absent == "FAIL: --data absent: there is no file or folder absent.csv"
    assert found["model"] == ["warn: not checked, until torch works"]
    assert found["server"][0].startswith("warn: not checked, without an invite")
    assert {"clock", "temperature", "memory"} <= found.keys()


def test_a_running_device_is_checked_against_the_servers_own_tasks(terminals):
    folder = terminals.folder
    np.savez(folder / "log.npz", x=np.arange(60.0).reshape(30, 2), kind=np.arange(30) % 2)
    (folder / "model.py").write_text(MODEL.format(2))
    (folder / "wrong.py").write_text(MODEL.format(5))
    task = {"dataset": {"label": "kind"}, "model": "model.py:build", "max_rounds": 10_000}
    tasks = dict.fromkeys("ab", task)
    terminals.workflow({"scheduler": "heft", "fleet": {"devices": 1}, "tasks": tasks})
    terminals.server()
    data = ("--data=a=log.npz", "--data=b=log.npz", "--model=model.py:build")
    terminals.client("pi", *data, "--speed=0.1").says("joined")

    mistakes = ("--data=c=log.npz", "--model=b=wrong.py:build")
    found = findings(terminals.run("doctor", "--state=state-pi", *data, *mistakes, status=1))
    assert found["torch"][0].startswith("ok") and "trains on" in found["torch"][0]
    assert found["server"] == [f"ok: {terminals.address} answers, with TLS"]
    assert found["device"] == ["ok: enrolled as pi; the run has 2 tasks"]
    assert [text.split(":")[0] for text in found["data"]] == ["ok", "ok", "warn"]
    assert "--data c is not used" in found["data"][2]
    a, b = found["task"]
    assert a.startswith("ok: a: trains on 19 samples")
    assert b.startswith("FAIL: b: wrong.py:build cannot take")
