"""Systems that are not supported are refused in plain words."""

import importlib.util
import platform
import signal
import sys

import pytest
from typer.testing import CliRunner

import fedflock
from fedflock.cli import app
from fedflock_common.systems import unsupported_reason


def pretend(monkeypatch, system, machine, bits=64):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(sys, "maxsize", 2 ** (bits - 1) - 1)


@pytest.mark.parametrize(
    "machine, start",
    [
        (("Linux", "aarch64"), None),
        (("Darwin", "arm64"), None),
        (("Linux", "aarch64", 32), "a 32-bit system is not supported"),
        (("Darwin", "x86_64"), "macOS on x86_64 is not supported"),
        (("Windows", "AMD64"), "Windows is not supported; use WSL 2"),
    ],
)
def test_which_systems_are_supported(monkeypatch, machine, start):
    pretend(monkeypatch, *machine)
    reason = unsupported_reason()
    assert reason.startswith(start) if start else reason is None
    monkeypatch.setenv("FEDFLOCK_ANY_SYSTEM", "1")
    assert unsupported_reason() is None


def test_commands_and_functions_refuse_and_doctor_says_why(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    pretend(monkeypatch, "Windows", "AMD64")
    for command in (["server", "flow.yaml"], ["client", "--state", "state"]):
        assert "Windows is not supported" in str(CliRunner().invoke(app, command).exception)
    with pytest.raises(fedflock.FedflockError, match="Windows is not supported"):
        fedflock.simulate("flow.yaml", "out")
    doctor = CliRunner().invoke(app, ["doctor"])
    assert (doctor.exit_code, doctor.output.split()[:3]) == (1, ["FAIL", "system", "Windows"])


def test_doctor_can_be_imported_where_there_is_no_sigkill(monkeypatch):
    spec = importlib.util.find_spec("fedflock_client.doctor.torch_checks")
    monkeypatch.delattr(signal, "SIGKILL")
    spec.loader.exec_module(importlib.util.module_from_spec(spec))
