"""A device on the instruction set of a Raspberry Pi 4, under qemu. It needs Debian or Ubuntu.

TORCH names the versions to try, as in `make test-arm TORCH="2.9.1 2.3.1"`.
"""

import os
import re
import shutil
import sys

import pytest

from tests.boards.one_round import train_a_round, uv
from tests.compose.engine import ROOT, run, unavailable

pytestmark = pytest.mark.timeout(1800)

FIRST_CHOICE = re.search(r"ARM_TORCH=\(([\d.]+)", (ROOT / "deploy/install.sh").read_text())[1]
# torch asks /proc and /sys what the processor is, and qemu would show it the host's.
MIDR = "0x00000000410fd083"
CPUINFO = """processor\t: {}
Features\t: fp asimd evtstrm crc32 cpuid
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd08
CPU revision\t: 3

"""


def unpack_python(folder):
    """The host's release of Python for arm64, by an apt that leaves the host's own state alone."""
    for made in ("lists/partial", "archives/partial", "root/proc"):
        (folder / made).mkdir(parents=True)
    (folder / "status").touch()
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Dir::State": folder,
        "Dir::State::status": folder / "status",
        "Dir::Cache": folder,
    }
    apt = ["apt-get", *(f"-o{name}={value}" for name, value in settings.items())]
    run(*apt, "update")
    run(
        *apt, "install", "-y", "--download-only", "--no-install-recommends", "python3", "libstdc++6"
    )
    root = folder / "root"
    for package in folder.glob("archives/*.deb"):
        run("dpkg-deb", "--extract", package, root)
    if not (root / "lib").exists():
        (root / "lib").symlink_to("usr/lib")
    cores = range(os.cpu_count())
    (root / "proc/cpuinfo").write_text("".join(map(CPUINFO.format, cores)))
    for core in cores:
        (about := root / f"sys/devices/system/cpu/cpu{core}/regs/identification").mkdir(
            parents=True
        )
        (about / "midr_el1").write_text(f"{MIDR}\n")
    return root


def install(root, folder, *requirements):
    """Returns a program that is the emulated Python, with these packages."""
    version = (root / "usr/bin/python3").resolve().name.removeprefix("python")
    target = ("--python-platform", "aarch64-manylinux_2_31", "--python-version", version)
    uv("pip", "install", *target, "--only-binary=:all:", "--target", folder, *requirements)
    if version == "{}.{}".format(*sys.version_info):  # ten times as fast as under emulation
        unused = "/(testing|tests|include|_inductor|onnx)/"
        used = (root / f"usr/lib/python{version}", folder / "torch")
        run(sys.executable, "-m", "compileall", "-q", "-x", unused, *used)
    python = folder / "python"
    # With -0 it takes this script for its executable, so its children are emulated too.
    python.write_text(
        f'#!/bin/sh\nexport PYTHONHOME="{root}/usr" PYTHONPATH="{folder}"\n'
        f'exec qemu-aarch64 -cpu cortex-a72 -L "{root}" -0 "$0" "{root}/usr/bin/python3" "$@"\n'
    )
    python.chmod(0o755)
    return python


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    if not shutil.which("qemu-aarch64"):
        unavailable("this needs qemu-aarch64: apt install qemu-user")
    return unpack_python(tmp_path_factory.mktemp("arm64"))


@pytest.mark.parametrize("torch", (os.environ.get("TORCH") or FIRST_CHOICE).split())
def test_a_cortex_a72_trains_a_round(torch, root, wheel, terminals):
    # Before 2.3, torch cannot use numpy 2.
    numpy = "numpy<2" if torch.startswith("2.2.") else "numpy"
    python = install(root, terminals.folder / "packages", wheel, f"torch=={torch}", numpy)
    assert run(python, "-c", "import os; print(os.uname().machine)") == "aarch64"
    train_a_round(terminals, python, timeout_s=1200)
