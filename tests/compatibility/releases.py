"""The releases that today's code must stay compatible with, and a way to run their commands."""

import io
import json
import os
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent

# The first argument is the folder that the code must come from. It leaves a note of where it did.
_LAUNCH = """
import os, pathlib, sys
import fedflock.cli
origin = pathlib.Path(fedflock.cli.__file__)
assert origin.is_relative_to(sys.argv.pop(1)), f"{origin} is not the release"
pathlib.Path(f"origin-{os.getpid()}").write_text(str(origin))
sys.argv[0] = "fedflock"
fedflock.cli.main()
"""


class MissingCommit(Exception):
    pass


@dataclass(frozen=True)
class Release:
    name: str
    commit: str
    packages: tuple[str, ...]
    """The folders of its top-level packages, in that commit."""

    @property
    def stored(self):
        return HERE / "stored" / self.name

    def read(self, name):
        return json.loads((self.stored / name).read_text())

    def unpack_stored(self, folder):
        _extract((self.stored / "files.tar.xz").read_bytes(), folder)

    def check_out(self, folder):
        try:
            _git("cat-file", "-e", f"{self.commit}^{{commit}}")
        except (FileNotFoundError, subprocess.CalledProcessError):
            raise MissingCommit(
                f"git cannot read commit {self.commit[:7]} of release {self.name} here; "
                "use a full clone"
            ) from None
        _extract(_git("archive", self.commit, *self.packages), folder)
        return Source(folder, tuple(str((folder / each).parent) for each in self.packages))


RELEASES = [
    Release("0.1.0", "46a7a6a9e82f861c5dedc2ce5ace3df600884638", ("fedflock",)),
]


@dataclass(frozen=True)
class Source:
    """A release's code on disk."""

    folder: Path
    roots: tuple[str, ...]

    @property
    def environment(self):
        return {**os.environ, "PYTHONPATH": os.pathsep.join(self.roots), "OMP_NUM_THREADS": "1"}

    def take_over(self):
        """Give this to `Terminals` as `before`, and the release runs the command."""
        words = [sys.executable, "-c", _LAUNCH, str(self.folder), *sys.argv[1:]]
        os.execve(sys.executable, words, self.environment)

    def ran(self, terminals, command):
        note = terminals.folder / f"origin-{command.pid}"
        return note.exists() and Path(note.read_text()).is_relative_to(self.folder)


def _git(*words):
    command = ["git", "-C", HERE.parents[1], *words]
    return subprocess.run(command, capture_output=True, check=True).stdout


def _extract(archive, folder):
    with tarfile.open(fileobj=io.BytesIO(archive)) as opened:
        opened.extraction_filter = getattr(tarfile, "tar_filter", None)  # from Python 3.10.12
        opened.extractall(folder)
