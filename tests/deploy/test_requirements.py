"""What the extras make pip install, and how the manual says to install them."""

import re
from pathlib import Path

from hatchling.metadata.core import ProjectMetadata
from hatchling.plugin.manager import PluginManager
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


def requirements(extra, kernel):
    extras = ProjectMetadata(str(ROOT), PluginManager()).core.optional_dependencies
    return {
        each.name: each.specifier
        for each in map(Requirement, extras[extra])
        if not each.marker or each.marker.evaluate({"platform_release": kernel})
    }


def test_a_server_on_a_jetson_needs_nothing_that_would_replace_its_torch():
    needed = requirements("server", "5.15.148-tegra")
    assert not {"torchvision", "medmnist"} & needed.keys()
    assert "2.9.0" not in needed["stable-baselines3"]  # it needs torch 2.8
    assert "2.8.0" in needed["stable-baselines3"]  # it needs torch 2.3


def test_a_server_elsewhere_can_read_every_dataset():
    assert requirements("datasets", "6.1.0").items() <= requirements("server", "6.1.0").items()


def test_nothing_tells_users_to_install_fedflock_by_name_as_it_is_on_no_index():
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")]
    for package in ("common", "edge_client", "fedflock", "server"):
        files += (ROOT / package).rglob("*.py")
    by_name = re.compile(r"""pip install ['"]?fedflock""")
    assert [file for file in files if by_name.search(file.read_text())] == []
