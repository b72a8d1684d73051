"""fedflock as boards get it: installed from a wheel. Run `make test-boards` and `make test-arm`."""

import sys

import pytest

from tests.compose.engine import ROOT, run


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))
