"""The checks that need no torch: the connection to the server, the clock and the board."""

import asyncio
import time
from dataclasses import replace

import pytest

from fedflock_client.doctor import board
from fedflock_client.doctor.board import check_clock, check_readings
from fedflock_client.doctor.server import check_server
from fedflock_client.options import DeviceOptions
from fedflock_client.resource_limits import ResourceLimits
from fedflock_client.telemetry import Readings
from fedflock_common.wire.join_tokens import JoinToken, format_join_token
from fedflock_server.fleet.access.authority import CertificateAuthority
from tests.processes import free_port

YEAR_S = 365 * 24 * 3600
HEALTHY = Readings(0, 0, 10**9, temperature_c=50, battery_percent=90, throttled=0)


@pytest.fixture
def join_token(tmp_path):
    authority = CertificateAuthority(tmp_path / "authority.pem").certificate
    return JoinToken(authority=authority, addresses=[f"127.0.0.1:{free_port()}"], secret=b"x" * 32)


def findings_for(**options):
    findings = asyncio.run(check_server(DeviceOptions(**options))).findings
    return [f"{each.level}: {each.text} -> {each.remedy}".removesuffix(" -> ") for each in findings]


@pytest.mark.slow
def test_the_server_check_follows_a_device_from_invite_to_revocation(terminals, join_token):
    task = {"dataset": "iris", "model": "mlp"}
    terminals.workflow(
        {"scheduler": "heft", "fleet": {"devices": 2}, "join_wait_s": 600, "tasks": {"t": task}}
    )
    terminals.server().says("listening on")
    mine = {"join_file": terminals.folder / "invite", "state": terminals.folder / "state-pi"}
    assert findings_for(**mine) == [
        f"ok: {terminals.address} answers, with TLS",
        "ok: has not joined yet",
    ]
    assert not mine["state"].exists()

    (text,) = findings_for(**mine, server=join_token.addresses[0])
    assert text.startswith("fail") and "nothing listens there" in text and "--server" in text
    (text,) = findings_for(
        join=format_join_token(join_token), state=mine["state"], server=terminals.address
    )
    assert text.startswith("fail") and "another server than the invite's" in text

    (client := terminals.client("pi")).says("joined")
    assert findings_for(**mine)[1] == "ok: enrolled as pi; the run has 1 task"
    terminals.run("devices", "out", "--revoke", "pi")
    assert client.wait() == 1
    text = findings_for(**mine)[1]
    assert text.startswith("fail") and "revoked" in text and "`fedflock invite`" in text
    mine["join_file"].write_text(terminals.run("invite", "out"))
    assert findings_for(**mine)[1] == "ok: will enrol again with its new invite"


def test_an_unusable_invite_is_explained(tmp_path, join_token):
    assert "no invite in" in findings_for(join_file=tmp_path / "absent", state=tmp_path)[0]
    assert "cut short" in findings_for(join=format_join_token(join_token)[:-9], state=tmp_path)[0]
    join_token.plaintext = True
    assert "add --insecure" in findings_for(join=format_join_token(join_token), state=tmp_path)[0]


@pytest.mark.parametrize(
    "years, synchronised, level",
    [
        (0, True, "ok"),
        (-1, None, "ok"),
        (-1, False, "warn"),
        (-3, False, "fail"),
        (60, None, "fail"),
    ],
)
def test_the_clock_must_suit_the_certificate(years, synchronised, level, join_token):
    finding = check_clock(time.time() + years * YEAR_S, join_token, synchronised)
    assert (finding.level, "timedatectl" in finding.remedy) == (level, level != "ok")


@pytest.mark.parametrize(
    "change, level, cause, remedy",
    [
        ({"temperature_c": 85}, "fail", "85 C", "fan"),
        ({"battery_percent": 5}, "fail", "5%", "charge"),
        ({"memory_available_bytes": 10**7}, "fail", "10 MB", "stop other programs"),
        ({"memory_available_bytes": 2 * 10**8}, "warn", "200 MB", "stop other programs"),
        ({"throttled": 0x50005}, "warn", "under-voltage, throttled now", "power supply"),
        ({"throttled": 0x80000}, "warn", "soft temperature limit earlier", "fan"),
    ],
)
def test_a_board_in_trouble_is_told_what_to_do(change, level, cause, remedy):
    readings = replace(HEALTHY, **change)
    (finding,) = [each for each in check_readings(readings, ResourceLimits()) if each.level != "ok"]
    assert finding.level == level and cause in finding.text and remedy in finding.remedy
    # It fails exactly when the client would decline work.
    assert (level == "fail") == bool(ResourceLimits().decline_reason(readings, model_bytes=0))


@pytest.mark.parametrize(
    "vcgencmd, text",
    [
        ("throttled=0x50000", "under-voltage, throttled earlier"),
        ("throttled=0x0", "none since boot"),
        ("Can't open device file: /dev/vcio", "none now; earlier events need vcgencmd"),
        (None, "none now; earlier events need vcgencmd"),
    ],
)
def test_only_the_firmware_knows_of_throttling_since_boot(vcgencmd, text, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    if vcgencmd:
        (tmp_path / "vcgencmd").write_text(f'#!/bin/sh\necho "{vcgencmd}"\n')
        (tmp_path / "vcgencmd").chmod(0o755)
    findings = check_readings(HEALTHY, ResourceLimits(), board.firmware_throttling())
    assert next(each for each in findings if each.subject == "throttling").text.startswith(text)


def test_a_jetsons_user_is_told_which_group_opens_the_gpu(tmp_path, monkeypatch):
    (tmp_path / "dri").mkdir()
    (render := tmp_path / "dri/renderD128").touch()
    monkeypatch.setattr(board.os, "access", lambda path, _: path != render)  # root may open all
    assert not list(board.check_gpu_access(tmp_path))  # it is no Jetson
    (tmp_path / "nvmap").touch()
    (finding,) = board.check_gpu_access(tmp_path)
    assert finding.text == f"this user cannot open {render}"
    assert finding.remedy.endswith(f"--group-add {render.stat().st_gid}")
