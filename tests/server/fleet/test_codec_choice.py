import pytest

from fedflock.common.work import Transfer
from fedflock.server.coordinator.measurements import lightest_codec
from fedflock.server.coordinator.state import Device, Direction


@pytest.mark.parametrize(
    ("megabytes_a_second", "compute_s", "codec"),
    [(1, 40, "none"), (1, 20, "16bit"), (1, 7, "8bit"), (1, 5, "topk"), (100, 0.01, "none")],
)
def test_auto_compresses_no_more_than_the_link_and_the_work_call_for(
    megabytes_a_second, compute_s, codec
):
    link = Direction(last=Transfer(megabytes_a_second * 10**6, 1.0))
    assert lightest_codec(Device({}, link, link), 10**6, compute_s) == codec
