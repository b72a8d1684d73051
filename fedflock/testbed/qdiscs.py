"""Builds, but does not run, the tc commands that shape an interface's outgoing traffic.

Up to four queueing disciplines are stacked, each for one job:

- tbf is a gate. Open, it only splits the kernel's 64 kB offload packets, which would otherwise
  pass in bursts. Shut, its bucket is smaller than any packet, so it drops new ones and holds
  those queued. That is how an outage is made, since tc refuses a rate of 0.
- netem delays, if the link has a delay. It stands before the queue, so that packets in flight,
  such as the ACKs of a fast download, take up no room there.
- htb sets the rate. tbf could, but it refills its bucket at every change, and on a trace
  those free bursts add up.
- bfifo is the queue. It counts bytes, so a burst of ACKs does not fill it.
"""

import math
from dataclasses import dataclass

# Marks the root as ours, so that a killed shaper's rules can be told from someone else's.
ROOT = "fed:"

_ETHERNET_HEADER = 14
_TCP_IP_HEADERS = 52
_QUEUE_S = 0.2
_MIN_QUEUE_PACKETS = 64
_BURST_S = 0.001
_IN_FLIGHT_PACKETS = 100_000  # a second at 1 Gbit/s


@dataclass(frozen=True)
class Qdiscs:
    """Builds the tc commands that set one interface's outgoing rate, delay and outages."""

    interface: str
    mtu: int
    delay_s: float = 0.0
    """A delay above 0 needs netem in the kernel."""
    jitter_s: float = 0.0

    def install(self, rate: float) -> list[str]:
        """Return the commands that start shaping at `rate` bits a second. 0 blocks all traffic."""
        parent = "3:1" if self.delay_s else f"{ROOT}1"
        return [
            self._gate("add", is_open=rate > 0),
            *([self._delay()] if self.delay_s else []),
            f"tc qdisc add dev {self.interface} parent {parent} handle 1: htb default 1",
            self._class("add", rate or 1e6),
            self._queue("add", rate),
        ]

    def change(self, old_rate: float, rate: float) -> list[str]:
        commands = [self._class("change", rate), self._queue("change", rate)] if rate else []
        if (old_rate > 0) != (rate > 0):
            commands.append(self._gate("change", is_open=rate > 0))
        return commands

    def _gate(self, verb: str, is_open: bool) -> str:
        # While shut, tbf tries its first packet again after size / rate. At 1 Mbit/s that
        # is within 12 ms, so it notices in time that the gate has opened.
        bucket = f"rate 40gbit burst {self._frame + 64}" if is_open else "rate 1mbit burst 16"
        return f"tc qdisc {verb} dev {self.interface} root handle {ROOT} tbf {bucket} limit 65536"

    def _class(self, verb: str, rate: float) -> str:
        # A link's rate counts TCP payload, as in the relay and the simulator; tc counts frames.
        wire_rate = rate * self._frame / (self.mtu - _TCP_IP_HEADERS)
        # htb sends a frame before it has the tokens, so the burst need only cover a late timer.
        burst = math.ceil(wire_rate / 8 * _BURST_S)
        return (
            f"tc class {verb} dev {self.interface} parent 1: classid 1:1 htb "
            f"rate {wire_rate:.0f}bit burst {burst} cburst {burst} quantum {self._frame}"
        )

    def _queue(self, verb: str, rate: float) -> str:
        # TCP needs a longer queue to fill a link with a longer delay.
        seconds = _QUEUE_S + self.delay_s + self.jitter_s
        limit = max(round(rate / 8 / self.mtu * seconds), _MIN_QUEUE_PACKETS) * self._frame
        return f"tc qdisc {verb} dev {self.interface} parent 1:1 handle 2: bfifo limit {limit}"

    def _delay(self) -> str:
        delay = f"delay {self.delay_s * 1e6:.0f}us {self.jitter_s * 1e6:.0f}us"
        # With any rate set, netem keeps packets in order under jitter.
        return (
            f"tc qdisc add dev {self.interface} parent {ROOT}1 handle 3: "
            f"netem limit {_IN_FLIGHT_PACKETS} {delay} rate 30gbit"
        )

    @property
    def _frame(self) -> int:
        return self.mtu + _ETHERNET_HEADER
