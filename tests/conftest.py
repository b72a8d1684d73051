from contextlib import closing

import pytest

from tests.processes import Terminals


@pytest.fixture
def terminals(tmp_path):
    with closing(Terminals(tmp_path)) as opened:
        yield opened
        for command in opened.commands:  # shown if the test has failed
            print(f"--- process {command.pid}\n{command.output[-3000:]}")
