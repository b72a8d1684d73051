"""The choice of a torch build, with the real pip and indexes of empty wheels on loopback."""

import os
import subprocess
import threading
import venv
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pip
import pytest

from tests.processes import free_port

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "deploy/install_torch.py"
WHEELS = [
    ("cpu", "torch", "2.14.1+cpu", "sympy"),
    ("cpu", "torch", "2.15.0+cpu", "sympy"),
    ("cpu", "torchvision", "0.29.2+cpu", "torch==2.14.1"),
    ("usual", "torch", "2.9.1", "sympy"),
    ("usual", "torch", "2.14.1", "nvidia-cudnn"),
    ("usual", "torchvision", "0.24.1", "torch==2.9.1"),
    ("usual", "torchvision", "0.29.2", "torch==2.14.1"),
    ("usual", "nvidia-cudnn", "9", None),
    ("usual", "sympy", "1", None),
]
# The script, on a made-up machine and with a local index in place of PyTorch's.
RUN = """
import platform, sys
sys.path.insert(0, {folder!r})
import install_torch
install_torch.CPU_INDEX = {index!r}
install_torch.JETSON_RELEASE = install_torch.Path("nv_tegra_release")
platform.system, platform.machine = lambda: "Linux", lambda: {machine!r}
install_torch.main()
"""


@pytest.fixture(scope="module")
def indexes(tmp_path_factory):
    root = tmp_path_factory.mktemp("indexes")
    for index, name, version, needs in WHEELS:
        (folder := root / index / name).mkdir(parents=True, exist_ok=True)
        stem = f"{name.replace('-', '_')}-{version}"
        about = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}/__init__.py", "")
            requirement = f"Requires-Dist: {needs}\n" if needs else ""
            wheel.writestr(f"{stem}.dist-info/METADATA", about + requirement)
            wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
            wheel.writestr(f"{stem}.dist-info/RECORD", "")
    handler = partial(SimpleHTTPRequestHandler, directory=root)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class Machine:
    """A new virtual environment, whose pip knows only the local indexes."""

    def __init__(self, folder, indexes):
        self.folder, self._indexes = folder, indexes
        venv.create(folder / "venv", symlinks=True)
        (self._site,) = folder.glob("venv/lib/*/site-packages")
        (self._site / "pip").symlink_to(Path(pip.__file__).parent)
        (folder / "pins").write_text("torch==2.14.1\n")
        self._env = {"PATH": str(folder), "PIP_CONFIG_FILE": os.devnull, "PIP_NO_CACHE_DIR": "1"}
        self._env |= {"PIP_INDEX_URL": f"{indexes}/usual", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}

    def python(self, *arguments, **env):
        command = [self.folder / "venv/bin/python", *arguments]
        options = {"cwd": self.folder, "env": self._env | env, "text": True}
        result = subprocess.run(command, capture_output=True, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stderr

    def choose(self, *arguments, machine="x86_64", reachable=True, **env):
        index = f"{self._indexes if reachable else f'http://127.0.0.1:{free_port()}'}/cpu"
        program = RUN.format(folder=str(SCRIPT.parent), index=index, machine=machine)
        return self.python("-Bc", program, *arguments, **env)

    @property
    def installed(self):
        return {each.stem for each in self._site.glob("*.dist-info")}


@pytest.fixture
def machine(tmp_path, indexes):
    return Machine(tmp_path, indexes)


def test_without_a_gpu_no_cuda_is_installed_and_a_second_run_keeps_that(machine):
    assert "notice" not in machine.choose("-c", "pins")
    machine.python("-m", "pip", "install", "-c", "pins", "torch>=2.2", "torchvision>=0.17")
    assert "notice" not in machine.choose("-c", "pins", reachable=False)
    assert machine.installed == {"torch-2.14.1+cpu", "torchvision-0.29.2+cpu", "sympy-1"}


def test_with_a_gpu_the_choice_is_left_to_pip(machine):
    (tool := machine.folder / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA L4'\n")
    tool.chmod(0o755)
    assert (machine.choose("-c", "pins"), machine.installed) == ("", set())


def test_an_index_out_of_reach_gets_a_notice_and_no_other_index_stands_in(machine, indexes):
    said = machine.choose(reachable=False, PIP_EXTRA_INDEX_URL=f"{indexes}/usual")
    assert "CPU builds could not be fetched" in said and "4 GB of CUDA" in said
    assert not machine.installed


def test_a_pi_without_the_index_gets_the_last_usual_build_that_has_no_cuda(machine):
    assert "without CUDA" in machine.choose(machine="aarch64", TORCH_INDEX="off")
    assert machine.installed == {"torch-2.9.1", "torchvision-0.24.1", "sympy-1"}


def test_an_unsupported_system_is_refused_before_anything_is_installed(machine):
    with pytest.raises(AssertionError, match="error: Linux on riscv64 is not supported"):
        machine.choose(machine="riscv64")


def test_make_chooses_torch_before_it_installs_the_rest():
    for target in ("demo", "test"):
        command = ["make", "--dry-run", "--always-make", "-C", SCRIPT.parents[1], target]
        steps = subprocess.run(command, capture_output=True, text=True).stdout
        assert 0 < steps.find(SCRIPT.name) < steps.find("pip install")
