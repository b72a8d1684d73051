"""A device that crashes in a loop, on the virtual clock."""

import pytest

from fedflock_server.state.commands import Send
from tests.server.coordinator.world import World, workflow

WINDOW_S = 220


class CrashLoop(World):
    """d0 dies `lives_s` after its first order since it started, and is back `down_s` later."""

    lives_s, down_s, silently, crashing, _doomed = 0.05, 3, False, True, False

    def _receive(self, device, command):
        if device.id == "d0" and isinstance(command, Send) and self.crashing and not self._doomed:
            self._doomed = True
            self.after(self.lives_s, self.freeze if self.silently else self.kill, "d0")
            self.after(self.lives_s + self.down_s, self._start_again)
        super()._receive(device, command)

    def _start_again(self):
        device, self._doomed = self.devices["d0"], False
        device.order, device.unconfirmed, device.frozen, device.inbox = None, None, False, []
        device.has_joined = False
        self.join("d0")


class Unaudited:
    """The audit replays every commit at each commit, which is too slow for hundreds of rounds."""

    event = command = saved = staticmethod(lambda *_: None)


def fleet(kind=CrashLoop, selector="random", devices=10, **options):
    world = kind(workflow({"a": {"selector": selector, "max_rounds": 9999}}, devices=devices))
    vars(world).update(options, audit=Unaudited())
    return world.start()


def crash_warnings(world):
    return [w.device for w in world.coordinator.summary().warnings if w.kind == "crash_loop"]


@pytest.mark.slow
@pytest.mark.parametrize("selector", ["adaptive", "random"])
def test_with_one_device_of_ten_in_a_crash_loop_the_fleet_keeps_its_rate(selector):
    last = fleet(World, selector).run(until=20).rounds()[-1]
    healthy = WINDOW_S * last.round // last.finished_s
    for loop in (
        {},
        {"down_s": 30},  # as the systemd unit restarts it
        {"lives_s": 4},  # it finishes some rounds in each life
        {"silently": True, "down_s": 20},  # the board loses power, and closes no connection
    ):
        world = fleet(selector=selector, **loop).run(until=WINDOW_S)
        print(selector, loop, len(world.rounds()), "rounds, against", healthy)
        assert len(world.rounds()) >= 0.8 * healthy
        assert crash_warnings(world) == ["d0"]


@pytest.mark.slow
def test_the_backoff_doubles_and_a_device_that_stays_up_is_forgiven():
    world = fleet(devices=3)
    for device in world.devices.values():
        device.sample_s = 0.1
    pauses = [text for text in world.run(until=100).notices() if "no work" in text]
    assert [text.split(" for ")[-1] for text in pauses] == ["30 s", "60 s"]
    world.crashing = False
    assert crash_warnings(world.restart().start().run(until=300)) == ["d0"]
    assert crash_warnings(world.run(until=900)) == []


def test_a_fleets_only_device_is_named_and_not_paused():
    world = fleet(devices=1).run(until=20)
    assert crash_warnings(world) == ["d0"]
    world.crashing = False
    assert world.run(until=30).rounds()


def test_a_link_that_keeps_breaking_is_no_crash():
    world = fleet(World, devices=3)
    for seconds in range(10):
        world.after(seconds + 0.5, world.cut, "d0")
        world.after(seconds + 0.6, world.join, "d0")
    assert crash_warnings(world.run(until=12)) == []
    assert {device.outcome for each in world.rounds() for device in each.devices} == {"accepted"}
