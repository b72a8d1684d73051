"""The installer's decisions, with pip and the board stood in for. tests/boards runs all of it."""

import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "deploy" / "install.sh"
CPU_INDEX = "--index-url cpu-index"
BOARD = """
CPU_INDEX=cpu-index
uname() {{ echo {machine}; }}
is_jetson() {{ {jetson}; }}
have={have}
installed() {{ [[ -n $have ]] && echo "$have"; }}
pip() {{ echo "pip $*"; have=${{*: -1}}; }}
torch_works() {{ [[ ! $have =~ ^({dies})$ ]]; }}
"""


def bash(commands, *arguments, cwd=None):
    command = ["bash", "-c", f'source "{SCRIPT}"\n{commands}', "bash", *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, input="")


def choose(*arguments, machine="aarch64", jetson=False, have="", dies="none"):
    """The exit status, and what pip was told to install."""
    board = BOARD.format(machine=machine, jetson=str(jetson).lower(), have=have, dies=dies)
    result = bash(f'{board}\nread_arguments "$@"\nchoose_torch', *arguments)
    lines = result.stdout.splitlines()
    return result.returncode, [line[12:] for line in lines if line.startswith("pip install ")]


@pytest.mark.parametrize("jetson", [False, True])
def test_a_torch_that_works_is_kept(jetson):
    assert choose(have="2.8.0a0+nv25.6", jetson=jetson) == (0, [])


def test_a_pi_tries_cpu_builds_until_one_runs():
    first, newest, last = "torch==2.9.1", f"--upgrade {CPU_INDEX} torch", "torch==2.3.1"
    assert choose() == (0, [first])
    assert choose(have="2.6.0", dies="2.6.0|torch==2.9.1") == (0, [first, newest])
    assert choose(dies=".*") == (1, [first, newest, last])


def test_a_jetson_gets_no_cpu_build_unasked():
    assert choose(jetson=True) == (1, [])
    assert choose(jetson=True, have="2.5.0a0", dies=".*") == (1, [])
    assert choose("--torch", "nv/torch-2.5.whl", jetson=True) == (0, ["nv/torch-2.5.whl"])
    assert choose("--torch", "keep", jetson=True, have="2.5.0a0", dies=".*") == (0, [])
    assert choose("--torch", "keep", jetson=True) == (1, [])


@pytest.mark.parametrize(
    "machine, version, index",
    [("aarch64", "2.10.0", ""), ("aarch64", "2.11.0", CPU_INDEX), ("x86_64", "2.4.1", CPU_INDEX)],
)
def test_a_named_version_never_brings_cuda(machine, version, index):
    wanted = f"{index} torch=={version}".strip()
    assert choose(f"--torch={version}", machine=machine) == (0, [wanted])


def test_the_clients_paths_are_made_absolute(tmp_path):
    given = ("--data", "t=my log.csv", "--model=m.py:build", "--data=u=/a=b", "--name", "a=b")
    result = bash('read_arguments "$@"; printf "%s\\n" "${client[@]}"', "--", *given, cwd=tmp_path)
    assert result.stdout.splitlines() == [
        *("--data", f"t={tmp_path}/my log.csv", "--model", f"{tmp_path}/m.py:build"),
        *("--data", "u=/a=b", "--name", "a=b"),
    ]


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["ff1-secret"], "give the invite with --invite-file"),
        (["--invite-file", "ff1-secret"], "must name a file"),
        (["--invite-file", "-"], "holds no invite"),
        (["--", "--join=ff1-secret"], "the service sets --join itself"),
        (["--data", "t=log.csv"], "those of fedflock client go after --"),
        (["--torch"], "--torch needs a value"),
        (["--user", "no-such-user"], "there is no user"),
    ],
)
def test_bad_usage_is_explained_without_repeating_an_invite(arguments, cause):
    result = bash('read_arguments "$@"', *arguments)
    assert result.returncode == 2 and cause in result.stderr
    assert "secret" not in result.stdout + result.stderr
