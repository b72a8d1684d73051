import math
import random
import statistics
from itertools import pairwise

import pytest
from pydantic import ValidationError
from pytest import approx

from fedflock_common.links import Link
from fedflock_common.links.shannon import Shannon

# At 8 Mbit/s, a second carries this.
MB = 1_000_000


def channel(spec, device="a", seed=0):
    return Link.model_validate(spec).channel(seed, device)


@pytest.fixture
def trace(tmp_path):
    def write(content):
        path = tmp_path / "cell.up"
        path.write_bytes(content)
        return {"trace": str(path)}

    return write


def test_arrival_is_size_over_rate_plus_delay():
    link = channel({"uplink": "2Mbit", "downlink": "8Mbit", "delay": "40ms"})
    assert link.arrival("up", 10, MB) == approx(14.04)
    assert link.arrival("down", 10, MB) == approx(11.04)
    assert link.arrival("up", 10, 0) == approx(10.04)


def test_a_link_collapses_and_recovers():
    link = channel({"rate": "8M", "changes": {"at": "20s", "duration": "20s", "uplink": "80k"}})
    # 1 MB before the collapse, 0.2 MB during it, and 0.8 MB after.
    assert link.arrival("up", 19, 2 * MB) == approx(40.8)
    assert link.arrival("down", 19, 2 * MB) == approx(21)


def test_the_latest_change_wins_in_whatever_order_they_are_written():
    link = channel({"changes": [{"at": "40s", "rate": "4M"}, {"at": "20s", "rate": "1M"}]})
    assert [link.rate("up", t, t + 1) for t in (0, 30, 1000)] == [1e9, 1e6, 4e6]


def test_an_outage_stops_everything():
    outage = {"at": "1s", "duration": "5s"}
    link = channel({"rate": "8M", "outages": outage, "changes": {"at": "2s", "rate": "16M"}})
    assert link.arrival("up", 0, MB) == approx(1)
    assert link.arrival("up", 0, 2 * MB) == approx(6.5)
    assert link.arrival("down", 3, 0) == 6
    assert link.carried("down", 1, 6) == 0


def test_random_outages_take_their_share_at_times_that_differ_by_device_and_seed():
    spec = {"rate": "8M", "outages": {"every": "10s", "duration": "2s"}}
    assert channel(spec).carried("up", 0, 1000) == approx(800 * MB)
    starts = {channel(spec, name, seed).next_change("up", 0) for name in "ab" for seed in (0, 1)}
    assert len(starts) == 4
    assert channel(spec).next_change("down", 0) == channel(spec).next_change("up", 0)


def test_spread_is_log_normal_across_devices_and_keeps_the_ratio():
    links = [channel({"uplink": "8M", "downlink": "32M", "spread": 1}, f"{n}") for n in range(999)]
    logs = [math.log(link.rate("up", 0, 1) / 8e6) for link in links]
    assert (statistics.mean(logs), statistics.stdev(logs)) == approx((0, 1), abs=0.1)
    assert links[0].rate("down", 50, 51) == approx(4 * links[0].rate("up", 0, 1))


def test_the_shannon_rate_at_the_mean_gain_matches_the_formula():
    # 5 MHz x log2(1 + 0.05 x 2.5e-7 / 1.995e-14) = 5 x 19.257
    assert Shannon().rate(2.5e-7) == approx(96.28e6, rel=1e-4)


def test_shannon_draws_its_gain_once_and_fades_each_coherence_time():
    def gain(link, time_s):
        return (2 ** (link.rate("up", time_s, time_s + 0.1) / 5e6) - 1) * 1.995e-14 / 0.05

    gains = [gain(channel("shannon", str(n)), 0) for n in range(2000)]
    assert statistics.mean(gains) == approx(2.5e-7, rel=0.1)
    assert statistics.median(gains) == approx(2.5e-7 * math.log(2), rel=0.1)
    link = channel("shannon")
    assert gain(link, 7) == approx(gain(link, 7.8))
    assert statistics.stdev(math.log(gain(link, t)) for t in range(1000)) == approx(0.15, rel=0.1)


def test_jitter_stays_in_bounds_and_keeps_order():
    link = channel({"delay": "20ms", "jitter": "10ms"})
    times = [n / 1000 for n in range(10_000)]
    delays = [link.delay("up", t) for t in times]
    assert 0.010 <= min(delays) < 0.012 and 0.028 < max(delays) <= 0.030
    assert statistics.mean(delays) == approx(0.020, abs=0.001)
    assert all(a < b for a, b in pairwise(link.arrival("up", t, 0) for t in times))


@pytest.mark.parametrize(
    "content", [b"10\n10\n30\n100\n", b"\xef\xbb\xbf10\r\n 10 \r\n\r\n30\r\n100"]
)
def test_a_trace_is_replayed_in_a_loop(trace, content):
    link = channel({"uplink": trace(content)})
    assert link.arrival("up", 0.002, 3000) == approx(0.011)
    assert link.arrival("up", 0.002, 4500) == approx(0.031)
    assert link.arrival("up", 0.05, 3000) == approx(0.1105)
    assert link.carried("up", 0.05, 1.05) == approx(60_000)
    assert link.carried("up", 0.04, 0.09) == 0


def test_devices_can_start_a_trace_at_their_own_points(trace):
    spec = {"uplink": {**trace(b"100000\n"), "random_start": True}}
    assert len({channel(spec, name).arrival("up", 0, 1500) for name in "abc"}) == 3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no time above 0"),
        (b"0\n0\n", "no time above 0"),
        (b"1\n2.5\n", "line 2: expected whole milliseconds"),
        (b"5\n\n4\n", "line 3: the time decreases"),
        (b"\xff\xfe1\x00", "not UTF-8"),
    ],
)
def test_a_bad_trace_is_refused(trace, content, cause):
    with pytest.raises(ValidationError, match=cause):
        channel({"uplink": trace(content)})


@pytest.mark.parametrize("direction", ["up", "down"])
def test_answers_agree_with_each_other_in_any_order(trace, direction):
    rng = random.Random(0)
    stamps = sorted(rng.randrange(3000) for _ in range(500))
    spec = {
        "uplink": trace("\n".join(map(str, stamps)).encode()),
        "downlink": {"bandwidth_mhz": 0.1, "coherence": "300ms"},
        "changes": {"at": "20s", "duration": "10s", "rate": "300k"},
        "outages": [{"every": "3s", "duration": "700ms"}, {"at": "25s", "duration": "10s"}],
    }
    queries = [(rng.uniform(0, 60), rng.randrange(1, 2 * MB)) for _ in range(200)]
    link, twin = channel(spec), channel(spec)
    ends = [link.departure(direction, *query) for query in queries]
    assert [twin.departure(direction, *query) for query in queries[::-1]] == ends[::-1]
    for (start, size), end in zip(queries, ends, strict=True):
        assert link.carried(direction, start, end) == approx(size, abs=0.01)
        halfway = link.departure(direction, start, size // 2)
        assert link.departure(direction, halfway, size - size // 2) == approx(end)
