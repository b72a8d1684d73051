"""The images, built once from a copy of the checkout. Run these tests with `make test-compose`."""

import os
import re
import shutil
import subprocess
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from tests.compose import offline
from tests.compose.engine import ROOT, Project, compose_command, docker, succeeds

COPIED = (".dockerignore", "docker-compose.yml", "LICENSE", "README.md", "pyproject.toml")
BUILT_BY = {"shaper": "results", "client": "device-1", "server": "server"}


@dataclass
class Checkout:
    folder: Path
    environment: dict[str, str]
    overrides: list[Path]

    def project(self):
        return Project(self.folder / "docker-compose.yml", self.environment, *self.overrides)


def pullable_base_image():
    """BASE_IMAGE, or the Dockerfile's own, if it is to be had. `debootstrap` asks no registry."""
    default = re.search(r"BASE_IMAGE:-(\S+)}", (ROOT / "docker/Dockerfile").read_text())[1]
    image = os.environ.get("BASE_IMAGE") or default
    if image == "debootstrap":
        return None
    found = succeeds("docker", "image", "inspect", image) or succeeds("docker", "pull", image)
    return image if found else None


def remove_stages(build_output):
    """The classic builder leaves each stage that was only copied from as a nameless image."""
    made = set(re.findall(r"---> ([0-9a-f]{12})", build_output))
    while spent := made & set(docker("images", "--quiet", "--filter", "dangling=true").split()):
        subprocess.run(["docker", "rmi", *spent], capture_output=True)
        made -= spent


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    compose_command()
    folder = tmp_path_factory.mktemp("checkout")
    for name in COPIED:
        shutil.copy(ROOT / name, folder)
    for name in ("docker", "fedflock", "common", "edge_client", "server"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))

    overrides = []
    if (base := pullable_base_image()) is None:
        base = offline.prepare(wheels=folder / "docker/wheels")
        services = {name: {"build": {"network": "none"}} for name in BUILT_BY.values()}
        overrides.append(folder / "no-network.yml")
        overrides[0].write_text(yaml.safe_dump({"services": services}))

    tag = f"test-{uuid.uuid4().hex[:8]}"
    checkout = Checkout(folder, {"BASE_IMAGE": base, "FEDFLOCK_TAG": tag}, overrides)
    said = ""
    try:
        with checkout.project() as project:
            said = project.compose("build", "--force-rm")
        if lock := os.environ.get("TESTBED_WAITS_FOR"):  # see .ci/run
            subprocess.run(["flock", lock, "true"], check=True)
        yield checkout
    finally:
        images = [f"fedflock-{target}:{tag}" for target in BUILT_BY]
        subprocess.run(["docker", "rmi", *images], capture_output=True)
        remove_stages(said)
        shutil.rmtree(folder / "docker/wheels")
