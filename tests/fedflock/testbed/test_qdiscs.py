from fedflock.testbed.qdiscs import Qdiscs
from tests import netns


def test_the_rate_leaves_room_for_headers():
    # 1,448 bytes of payload travel in a frame of 1,514.
    assert "rate 1514000bit" in Qdiscs("eth0", 1500).change(1e6, 1_448_000)[0]


def test_the_acks_in_flight_on_a_slow_uplink_take_no_room_in_its_queue():
    _, netem, htb, _, queue = Qdiscs("eth0", 1500, delay_s=0.3, jitter_s=0.01).install(2e6)
    assert netem.endswith("handle 3: netem limit 100000 delay 300000us 10000us rate 30gbit")
    assert "parent 3:1" in htb
    assert queue.endswith(f"bfifo limit {85 * 1514}")  # 510 ms of full frames


def test_tc_parses_the_netem_command():
    """tc checks the syntax before it asks the kernel, so this holds without netem too."""
    netns.require_namespaces()
    gate, netem, *_ = Qdiscs("eth0", 1500, delay_s=0.04, jitter_s=0.005).install(2e6)
    with netns.network() as (_, device):
        device.run(gate)
        try:
            device.run(netem)
        except RuntimeError as error:
            assert "qdisc kind is unknown" in str(error)
        else:
            assert "delay 40" in device.run("tc qdisc show dev eth0")
