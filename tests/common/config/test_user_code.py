import sys

import pytest

from fedflock_common.config.user_code import load_object


def test_a_file_runs_once_and_hides_no_module_of_its_name(tmp_path):
    (tmp_path / "random.py").write_text("thing = object()")
    assert load_object("random.py:thing", tmp_path) is load_object("./random.py:thing", tmp_path)
    assert not hasattr(sys.modules["random"], "thing")


@pytest.mark.parametrize(
    ("source", "reference", "message"),
    [
        ("build = 1", "mine.py:biuld", "did you mean 'build'"),
        ("", "other.py:build", "there is no file .*other.py"),
        ("", "x" * 300 + ".py:build", "there is no file"),
        ("", ":build", "write it as file.py:name"),
        ("def build(:", "mine.py:build", "SyntaxError.*line 1"),
        ("import nowhere", "mine.py:build", "ModuleNotFoundError"),
        ("raise SystemExit(2)", "mine.py:build", "SystemExit"),
    ],
)
def test_a_mistake_is_named_every_time(tmp_path, source, reference, message):
    (tmp_path / "mine.py").write_text(source)
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            load_object(reference, tmp_path)
