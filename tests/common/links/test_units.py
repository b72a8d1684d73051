import pytest

from fedflock_common.links.units import format_duration, format_rate, parse_duration, parse_rate


@pytest.mark.parametrize(
    "text",
    [
        *("2Mbit", "2 Mbit/s", "2mbps", "2 Mbps", "2Mb/s", "2M", "2MBit", " 2 MBIT ", "2000k"),
        *("2e6bit", "0.002Gbit", "2 megabits/sec", "2\N{NO-BREAK SPACE}Mbit"),
    ],
)
def test_rates_are_read_as_people_type_them(text):
    assert parse_rate(text) == 2_000_000


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (2000, "needs a unit"),
        ("2.5", "needs a unit"),
        ("2MB", "bytes"),
        ("2 MB/s", "bytes"),
        ("2mbyte", "bytes"),
        ("2Mibit", "unknown unit"),
        ("1,500kbit", "not a rate"),
        ("-2Mbit", "not a rate"),
        (True, "not a rate"),
        (0, "use `outages`"),
        ("1e999Mbit", "not between"),
        ("999bit", "not between"),
    ],
)
def test_doubtful_rates_are_refused(value, cause):
    with pytest.raises(ValueError, match=cause):
        parse_rate(value)


@pytest.mark.parametrize(
    ("value", "seconds"), [("40ms", 0.04), ("40 MS", 0.04), ("1.5 s", 1.5), ("2min", 120), (0, 0)]
)
def test_durations_are_parsed_to_seconds(value, seconds):
    assert parse_duration(value) == seconds


@pytest.mark.parametrize(
    ("value", "cause"), [(40, "needs a unit"), ("5m", "unknown unit"), ("1e9h", "year")]
)
def test_doubtful_durations_are_refused(value, cause):
    with pytest.raises(ValueError, match=cause):
        parse_duration(value)


def test_formatting_is_short_and_exact():
    assert (format_rate(250e3), format_duration(0.04)) == ("250kbit", "40ms")
    assert parse_rate(format_rate(1e7 / 3)) == 1e7 / 3
    assert parse_duration(format_duration(0.1 / 3)) == 0.1 / 3
