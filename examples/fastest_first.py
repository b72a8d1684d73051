"""An example of a selector of your own, with one option."""

from pydantic import Field

from fedflock import Choice, Round, Selector


class FastestFirst(Selector):
    """Selects the fastest devices, and keeps some places for those chosen least often."""

    fair_seats: int = Field(1, ge=0)
    """How many places are kept. Every field of a selector is an option in the workflow file."""

    def choose(self, round: Round) -> Choice:
        by_speed = sorted(round.members, key=lambda device: device.latency_s)
        fast = max(0, round.cohort_size - self.fair_seats)
        reasons = {device.id: f"needs {device.latency_s:.1f} s" for device in by_speed[:fast]}
        by_times_chosen = sorted(by_speed[fast:], key=lambda device: device.times_chosen)
        for device in by_times_chosen[: round.cohort_size - fast]:
            reasons[device.id] = f"only {device.times_chosen} turns so far"
        return Choice(reasons)
