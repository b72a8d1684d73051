"""Installs the build of PyTorch that suits this machine, into the Python that runs this script.

Run it before `pip install`, which would otherwise bring 4 GB of CUDA to every Linux machine.
A torch that is already installed is kept. TORCH_INDEX names another index of builds, such as a
mirror, or is `off` to leave the choice to pip.
"""

import argparse
import os
import platform
import runpy
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

CPU_INDEX = "https://download.pytorch.org/whl/cpu"
# pip's usual index has CPU builds for ARM up to 2.10, and 2.10 does not run on a Raspberry Pi 4.
ARM_FALLBACK = ("torch==2.9.1", "torchvision==0.24.1")
JETSON_RELEASE = Path("/etc/nv_tegra_release")
SYSTEMS = Path(__file__).resolve().parents[1] / "common/fedflock_common/systems.py"


def pip(*arguments, quiet=False, **variables):
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", *map(str, arguments)]
    return not subprocess.run(
        command, env={**os.environ, **variables}, capture_output=quiet
    ).returncode


def notice(text):
    print(f"notice: {text}", file=sys.stderr, flush=True)


def has_nvidia_gpu():
    try:
        return b"GPU" in subprocess.check_output(["nvidia-smi", "-L"], timeout=30)
    except (OSError, subprocess.SubprocessError):
        return False


def install_from(index, pins):
    """Take only torch and torchvision from `index`: it lacks new versions of what they need."""
    with tempfile.TemporaryDirectory(dir=sys.prefix) as folder:  # /tmp may be in memory, and small
        download = ("download", "--no-deps", "--only-binary=:all:", "--dest", folder, *pins)
        patience = ("--timeout=15", "--retries=1")
        # The variable replaces any extra index in pip's settings, which may hold a CUDA build.
        arguments = (*download, *patience, "--index-url", index, "torch", "torchvision")
        if not pip(*arguments, PIP_EXTRA_INDEX_URL=index):
            return False
        return pip("install", *pins, *Path(folder).glob("*.whl"))


def install(pins):
    """Return False if it failed. If it installs nothing, the next `pip install` chooses torch."""
    if find_spec("torch") and pip("install", "--no-index", "--no-deps", *pins, "torch", quiet=True):
        print("Keeping the installed torch.")
        return True
    index = os.environ.get("TORCH_INDEX")
    if JETSON_RELEASE.exists():
        notice(
            "this Python does not see NVIDIA's torch, so the Jetson's GPU will be idle. "
            "To use it, make the environment with `python3 -m venv --system-site-packages`."
        )
    elif not index and (platform.system() != "Linux" or has_nvidia_gpu()):
        return True
    if index != "off" and install_from(index or CPU_INDEX, pins):
        return True
    cause = "TORCH_INDEX is off" if index == "off" else "PyTorch's CPU builds could not be fetched"
    if platform.machine() == "aarch64":
        notice(f"{cause}. Installing {ARM_FALLBACK[0]} from pip's usual index, without CUDA.")
        return pip("install", *pins, *ARM_FALLBACK)
    notice(
        f"{cause}. pip will take its usual build, which on Linux brings 4 GB of CUDA and also "
        "works without a GPU. To avoid that, set TORCH_INDEX to a mirror of the CPU builds."
    )
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-c", "--constraint", help="a file of pinned versions, as for pip")
    constraint = parser.parse_args().constraint
    reason = runpy.run_path(str(SYSTEMS))["unsupported_reason"]()
    if reason:
        sys.exit(f"error: {reason}")
    if not os.access(sys.prefix, os.W_OK):
        sys.exit(f"error: cannot install into {sys.prefix}; activate a virtual environment first")
    if not install(["--constraint", constraint] if constraint else []):
        sys.exit("error: torch could not be installed; see pip's messages above")


if __name__ == "__main__":
    main()
