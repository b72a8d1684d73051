"""A user's selector and models, as written against release 0.1.0. Never bring this up to date."""

import math

import numpy as np
from pydantic import Field
from torch import nn

from fedflock import Choice, Memory, Probe, Selector


class Seen(Memory):
    rounds: int = 0
    figures: dict[str, float] = Field(default_factory=dict)


class Watchful(Selector):
    """It uses every hook, and puts what the last round showed it into the next round's notes."""

    work: int = 10
    overlap: bool = False
    memory: Seen = Field(default_factory=Seen)

    def to_probe(self, round):
        return Probe([device.id for device in round.members], 1)

    def choose(self, round):
        chosen = round.members[: round.seats]
        ids = [device.id for device in chosen]
        notes = {
            "seats": round.seats,
            "remembered": self.memory.rounds,
            "draw": round.rng.random(),
            **{f"probe loss of {device.id}": device.probe_loss for device in chosen},
            **{f"classes of {device.id}": len(device.labels) for device in chosen},
            **self.memory.figures,
        }
        samples = {id: self.work + place for place, id in enumerate(ids)}
        reasons = {id: f"seat {place}" for place, id in enumerate(ids)}
        return Choice(reasons, len(ids), notes, samples, dict.fromkeys(ids, 1.0), 0.3, self.overlap)

    def appraise(self, updates, rng):
        return {
            id: [float(np.linalg.norm(updates.delta(id))), updates.validation_loss([id])]
            for id in updates.devices
        }

    def learn(self, round, results):
        self.memory.rounds += 1
        for result in results:
            assert result.counted and result.latency_s >= result.compute_s > 0
            self.memory.figures[f"samples of {result.id}"] = result.samples_seen
            for name, figure in zip(("move", "loss"), result.appraisal, strict=False):
                self.memory.figures[f"{name} of {result.id}"] = figure


def tiny(shape, outputs):
    """It travels inside its order."""
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), outputs))


def wide(shape, outputs):
    """At 1.4 MB it travels in several pieces, and its update waits on the server's disk."""
    hidden = [nn.Linear(math.prod(shape), 600), nn.ReLU(), nn.Linear(600, 600), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(600, outputs))
