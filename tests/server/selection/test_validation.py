"""A user's own selector: its mistakes name it, and what it remembers survives a restart."""

import math

import pytest

from fedflock_common.errors import FedflockError
from tests.server.coordinator.world import World, workflow

SOURCE = """\
import math
from pydantic import Field
from fedflock_server.selection.base import Choice, Memory, Probe, Selector
class Notes(Memory):
    best: float = math.inf
    choices: int = 0
class Mine(Selector):
    memory: Notes = Field(default_factory=Notes)
    def to_probe(self, round): return {to_probe}
    def choose(self, round): self.memory.choices += 1; return {choose}
    def learn(self, round, results): {learn}
"""


def using(folder, to_probe="Probe()", choose="Choice({'d0': 'first'})", learn="pass"):
    (folder / "mine.py").write_text(SOURCE.format(to_probe=to_probe, choose=choose, learn=learn))
    return World(workflow({"a": {"selector": "mine.py:Mine"}}, folder=folder))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ({"to_probe": "1 / 0"}, "mine.py:9: ZeroDivisionError"),
        ({"choose": "{}['x']"}, "mine.py:10: KeyError: 'x'"),
        ({"learn": "results[9]"}, "mine.py:11: IndexError"),
        ({"to_probe": "['d0']"}, "must return a Probe"),
        ({"to_probe": "Probe(['d9'])"}, "it named 'd9'"),
        ({"to_probe": "Probe(['d0'], 0)"}, "at least one batch"),
        ({"choose": "None"}, "must return Choice"),
        ({"choose": "Choice(['d0'])"}, "must return Choice"),
        ({"choose": "Choice({})"}, "it chose no device"),
        ({"choose": "Choice({'d9': ''})"}, "it named 'd9'"),
        ({"choose": "Choice({'d0': ''}, enough='all')"}, "TypeError"),
        ({"choose": "Choice({'d0': ''}, notes={'why': 'so'})"}, "ValueError"),
    ],
    ids=str,
)
def test_a_mistake_names_the_task_the_selector_and_the_line(tmp_path, code, message):
    world = using(tmp_path, **code)
    with pytest.raises(FedflockError, match=r"^a: selector mine\.py:Mine failed") as caught:
        world.start().run()
    assert message in str(caught.value)
    assert world.rounds() == []


def test_enough_closes_the_round_and_notes_are_logged(tmp_path):
    choice = "Choice({'d0': 1, 'd1': 2}, enough=1, notes={'gain': 2, 'odd': math.nan})"
    world = using(tmp_path, choose=choice)
    world.devices["d0"].sample_s = 0.05
    world.start().run()
    assert world.outcomes(1) == {"d0": "surplus", "d1": "accepted"}
    assert world.rounds()[0].notes == {"gain": 2}


def test_memory_survives_a_restart_and_keeps_no_trace_of_an_uncommitted_round(tmp_path):
    world = using(tmp_path).start().run(until=1.5).restart().start()
    world.overflowing = True
    world.run(until=3)
    world.overflowing = False
    memory = world.run().coordinator.tasks["a"].load_selector().memory
    assert (memory.best, memory.choices) == (math.inf, 3)
