"""install.sh and the Dockerfiles, on a Debian that has pip and torch, and of this architecture."""

import shutil
import subprocess
import uuid

import pytest

from tests.boards.one_round import WORKFLOW, assert_trained, save_bars
from tests.compose import offline
from tests.compose.engine import LABEL, ROOT, compose_command, docker

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """With the wheels that an install needs in docker/wheels."""
    compose_command()
    folder = tmp_path_factory.mktemp("checkout")
    for name in (".dockerignore", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    for name in ("deploy", "fedflock", "common", "edge_client", "server"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    offline.prepare(wheels=folder / "docker/wheels")
    yield folder
    shutil.rmtree(folder)
    docker("image", "prune", "--force", "--filter", f"label={LABEL}")  # the spent stages


@pytest.fixture
def server(terminals):
    save_bars(terminals.folder / "my bars.npz")
    terminals.workflow(WORKFLOW)
    started = terminals.server()
    started.says("listening on")
    return started


@pytest.fixture
def board(checkout, terminals):
    """Runs a command in a new container, which shares the server's loopback."""
    data = f"{terminals.folder}/my bars.npz:/srv/my bars.npz:ro"
    options = ("--network=host", "-v", f"{checkout}:/src:ro", "-v", data, "-w", "/srv")
    id = docker("run", "-d", "--rm", *options, offline.BASE_IMAGE, "sleep", 1800)

    def execute(*command, input="", status=0):
        words = ["docker", "exec", "-i", id, *command]
        result = subprocess.run(words, input=input, capture_output=True, text=True)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout

    yield execute
    docker("kill", id)


def test_the_script_sets_up_a_device_and_is_safe_to_run_twice(server, board, terminals):
    invite = (terminals.folder / "invite").read_text()
    install = ("/src/deploy/install.sh", "--base", "--wheels", "/src/docker/wheels")
    client = ("--name", "board", "--data=bars=my bars.npz")
    said = board(*install, "--invite-file", "-", "--", *client, input=invite)
    assert "Keeping torch" in said and "bars: 56 samples" in said and "answers, with TLS" in said
    assert "Nothing has changed" not in said and invite.strip() not in said
    assert board("stat", "-c", "%a %U", "/etc/fedflock/invite") == "600 fedflock\n"
    holders = board("grep", "-rlFf", "/etc/fedflock/invite", "/etc", "/usr/local", "/var/tmp")
    assert holders == "/etc/fedflock/invite\n"
    board("test", "-e", "/etc/systemd/system/multi-user.target.wants/fedflock.service")

    assert "Nothing has changed" in board(*install)
    board("fedflock-service", "client")  # what the unit starts
    assert_trained(terminals, server)


@pytest.mark.parametrize("kind", ["arm64", "jetson"])
def test_a_dockerfile_gives_a_device(kind, checkout, server, terminals):
    image = f"fedflock-device:test-{uuid.uuid4().hex[:8]}"
    values = (f"BASE_IMAGE={offline.BASE_IMAGE}", "OPTIONS=--base --wheels /src/docker/wheels")
    build = ("-f", checkout / f"deploy/Dockerfile.{kind}", *(f"--build-arg={v}" for v in values))
    docker("build", "--force-rm", "--network=none", "-t", image, *build, checkout)
    try:
        (terminals.folder / "invite").chmod(0o644)
        mounts = (f"-v{terminals.folder / name}:/{name}:ro" for name in ("invite", "my bars.npz"))
        options = ("--name", "board", "--join-file", "/invite", "--data", "bars=/my bars.npz")
        docker("run", "--rm", "--network=host", *mounts, image, "client", *options)
    finally:
        docker("rmi", image)
    assert_trained(terminals, server)
