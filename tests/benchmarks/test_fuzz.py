"""A short, seeded spell of benchmarks/fuzz.py."""

from itertools import islice

import pytest

from benchmarks.fuzz import TARGETS, WORKFLOWS
from fedflock_common.errors import InputError

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("name", "count"), [("update", 10_000), ("workflow", 1000)])
def test_mutated_inputs_are_accepted_or_cleanly_refused(name, count):
    with TARGETS[name]() as target:
        assert all(map(target.accepts, target.seeds))
        accepted = sum(map(target.accepts, islice(target.inputs(seed=0), count)))
    assert 0 < accepted < count / 2


def test_the_fuzzer_runs_no_code_from_outside_its_folder(tmp_path):
    (tmp_path / "outside.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    text = WORKFLOWS[1].replace(b"mine.py", bytes(tmp_path / "outside.py"))
    with TARGETS["workflow"]() as target, pytest.raises(InputError, match="outside the fuzzer's"):
        target.read(text)
    assert not (tmp_path / "ran").exists()
