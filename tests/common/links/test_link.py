import json
from pathlib import Path

import pytest
from pydantic import ValidationError

from fedflock_common.links import PRESETS, Link


def test_a_preset_fills_in_what_is_left_out():
    link = Link.model_validate({"preset": "LTE", "uplink": "1Mbit"})
    assert (link.uplink, link.downlink, link.delay, link.jitter) == (1e6, 25e6, 0.03, 0.005)


def test_a_new_delay_drops_the_presets_jitter():
    assert Link.model_validate({"preset": "lte", "delay": 0}).jitter == 0


def test_a_bare_string_is_a_preset_or_a_rate():
    assert Link.model_validate("3G").uplink == 1e6
    assert Link.model_validate("250k").downlink == 250e3


@pytest.mark.parametrize(
    "spec",
    [
        *PRESETS,
        {},
        {"preset": "lte", "delay": "1ms"},
        {"uplink": {"model": "shannon", "power_w": 0.1, "coherence": "50ms"}, "spread": 1},
        {"changes": [{"at": "20s", "duration": "20s", "uplink": "0.1Mbit"}]},
        {"outages": [{"at": 0, "duration": "2s"}, {"every": "1min", "duration": "5s"}]},
    ],
    ids=str,
)
def test_a_link_survives_a_json_round_trip(spec):
    link = Link.model_validate(spec)
    assert Link.model_validate(json.loads(json.dumps(link.model_dump(mode="json")))) == link


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("satelite", "did you mean 'satellite'"),
        ("4g", "choose from: 3g, lte"),
        (5, "needs a unit"),
        ({"uplnk": "1Mbit"}, "did you mean 'uplink'"),
        ({"uplink": {"trce": "a.up"}}, "did you mean 'trace'"),
        ({"uplink": {"power": 1}}, "did you mean 'power_w'"),
        ({"uplink": {"mean_gain": 1e-30}}, "this radio's rate is"),
        ({"delay": "5ms", "jitter": "6ms"}, "must not exceed delay"),
        ({"delay": "40s"}, "at most 10s"),
        ({"preset": "shannon", "spread": 1}, "fixed rates"),
        ({"changes": [{"at": "1s"}]}, "needs `rate`"),
        ({"outages": [{"duration": "1s"}]}, "needs `at`"),
        ({"outages": [{"every": "1s", "duration": "1s"}]}, "never up"),
        ({"outages": [{"every": "2s", "duration": "1s"}] * 2}, "add up"),
        ({"uplink": {"trace": "absent.up"}}, "no trace file"),
    ],
    ids=str,
)
def test_mistakes_are_named(spec, cause):
    with pytest.raises(ValidationError, match=cause):
        Link.model_validate(spec)


def test_traces_are_found_beside_the_workflow_and_can_be_moved(tmp_path):
    (tmp_path / "cell.up").write_text("1\n")
    link = Link.model_validate({"rate": {"trace": "cell.up"}}, context={"folder": tmp_path})
    assert link.files() == [tmp_path / "cell.up"]
    assert Link.model_validate(link.model_dump(mode="json")) == link
    moved = link.with_files(lambda path: Path("/traces", path.name))
    assert moved.model_dump(mode="json")["downlink"]["trace"] == "/traces/cell.up"
    assert moved.files() == [Path("/traces/cell.up")]
