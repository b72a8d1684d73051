import pytest

from fedflock_common.wire.orders import Transfer
from fedflock_server.fleet.measurements import choose_codec
from fedflock_server.state.run_state import DeviceProfile, LinkMeasurements


@pytest.mark.parametrize(
    ("megabytes_a_second", "compute_s", "codec"),
    [(1, 40, "none"), (1, 20, "16bit"), (1, 7, "8bit"), (1, 5, "topk"), (100, 0.01, "none")],
)
def test_auto_compresses_no_more_than_the_link_and_the_work_call_for(
    megabytes_a_second, compute_s, codec
):
    link = LinkMeasurements(last=Transfer(megabytes_a_second * 10**6, 1.0))
    assert choose_codec(DeviceProfile({}, link, link), 10**6, compute_s) == codec
