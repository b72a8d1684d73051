"""A selector of your own: the fastest devices, and one seat for whoever has had fewest turns."""

from pydantic import Field

from fedflock import Choice, Round, Selector


class FastestFirst(Selector):
    fair_seats: int = Field(1, ge=0)
    """A field is an option in the workflow file."""

    def choose(self, round: Round) -> Choice:
        by_speed = sorted(round.members, key=lambda device: device.latency_s)
        fast = max(0, round.seats - self.fair_seats)
        reasons = {device.id: f"needs {device.latency_s:.1f} s" for device in by_speed[:fast]}
        by_turns = sorted(by_speed[fast:], key=lambda device: device.times_chosen)
        for device in by_turns[: round.seats - fast]:
            reasons[device.id] = f"only {device.times_chosen} turns so far"
        return Choice(reasons)
