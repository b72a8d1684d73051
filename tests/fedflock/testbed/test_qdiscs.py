from fedflock.testbed.qdiscs import Qdiscs
from tests import netns


def test_the_rate_leaves_room_for_headers():
    # 1,448 bytes of payload travel in a frame of 1,514.
    assert "rate 1514000bit" in Qdiscs("eth0", 1500).change(1e6, 1_448_000)[0]


def test_netem_holds_the_packets_in_flight():
    # 1,000 packets a second: 200 queued, and twice 310 in flight.
    assert (
        Qdiscs("eth0", 1500, delay_s=0.3, jitter_s=0.01)
        .install(12e6)[-1]
        .endswith("netem limit 820 delay 300000us 10000us rate 30gbit")
    )


def test_tc_parses_the_netem_command():
    """tc checks the syntax before it asks the kernel, so this holds without netem too."""
    netns.require_namespaces()
    *stack, netem = Qdiscs("eth0", 1500, delay_s=0.04, jitter_s=0.005).install(2e6)
    with netns.network() as (_, device):
        for command in stack:
            device.run(command)
        try:
            device.run(netem)
        except RuntimeError as error:
            assert "qdisc kind is unknown" in str(error)
        else:
            assert "delay 40" in device.run("tc qdisc show dev eth0")
