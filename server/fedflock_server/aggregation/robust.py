"""A mean that withstands poisoned updates, also where honest devices' data differs.

Medians and Krum discard the updates that are farthest from the rest, which under label skew are
mostly honest. This rule clips every update to about the median size, and takes weight only from
one that shows a sign of poisoning:

- Its device has a bad reputation, as `reputation.py` measures it over the rounds.
- It is large and points against the weights that the model has learnt, as with flipped labels.
- It is nearly the same as another, as when devices collude.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedflock_common.tensors.weights import Weights
from fedflock_server.aggregation.base import RoundReview
from fedflock_server.aggregation.mean import Mean
from fedflock_server.aggregation.reputation import earned_trust, fault, with_dissent, with_responses
from fedflock_server.aggregation.screening import (
    UpdateSize,
    Verdict,
    squared_distance,
    squared_norm,
)
from fedflock_server.aggregation.sketch import Sketch, from_text, sketch, to_text, unit

Floats = NDArray[np.float64]

# These five are multiples of the cohort's median.
_MOST_WEIGHT = 2.0
_MOST_WORK = 4.0
_CLIPPED_SIZE = 1.5
_OUTLYING_SIZE = 3.0
"""Beyond this, weight falls with the square of the size, until the device has earned trust."""
_MOST_BUFFER_CHANGE = 5.0

_OPPOSING_COSINE = -0.05
_OPPOSING_WEIGHT = 0.25
_DISSENTING_WEIGHT = 0.1
_SIMILAR_COSINE, _IDENTICAL_COSINE = 0.9, 0.999
_LEAST_PARAMETERS_TO_COMPARE = 100
"""In a smaller model, honest updates are often parallel by chance."""

_LEAST_TRUST = 1e-6
"""It keeps the sum of the weights above 0."""


class Robust(Mean):
    """Aggregates by a clipped mean that gives no weight to updates which look poisoned."""

    needs_guards = True

    def review(self, round: RoundReview) -> Mapping[str, Verdict]:
        ids, verdicts = list(round.verdicts), list(round.verdicts.values())
        model = sketch(round.base, round.parameters)
        position = from_text(round.position) if round.position else np.zeros_like(model)
        summaries = (_summarize(round, id) for id in ids)
        sketches, squares, buffer_changes = map(np.array, zip(*summaries, strict=True))
        deltas = sketches - model
        directions = np.array([unit(delta) for delta in deltas])
        sizes = _relative_sizes([each.size for each in verdicts], list(round.earlier.values()))
        votes = _votes(directions, sum(round.base[name].size for name in round.parameters))
        last = [round.reputations.get(id) for id in ids]
        reputations = with_responses(last, position, directions, copies=votes == 0)
        cosines, large = _cosines_with_model(round, squares), sizes > _CLIPPED_SIZE
        # An honest device can disagree with the majority too, but it adds to what has been learnt.
        suspect = (sizes >= 1) & (cosines < 0)
        reputations = with_dissent(reputations, last, directions, suspect, large)

        earned = earned_trust(reputations)
        trust = np.nan_to_num(earned, nan=1.0) * votes
        trust *= np.where(earned == 1, 1, _OUTLYING_SIZE / np.maximum(sizes, _OUTLYING_SIZE)) ** 2
        trust *= [1 - (1 - _DISSENTING_WEIGHT) * each.dissent for each in reputations]
        trust[large & (cosines < _OPPOSING_COSINE)] *= _OPPOSING_WEIGHT
        claimed = np.array([round.weights[id] for id in ids])
        factors = np.minimum(1, _MOST_WEIGHT * np.median(claimed) / claimed)
        factors *= np.maximum(trust, _LEAST_TRUST)
        # An update without trust is scaled to nothing, in case its round has no other.
        scales = (trust > 0) * _CLIPPED_SIZE / np.maximum(sizes, _CLIPPED_SIZE)
        scales = np.minimum(scales, [each.scale for each in verdicts])
        steps = deltas * (scales * claimed * factors / (claimed @ factors))[:, None]
        next_position = to_text(position + steps.sum(0))
        odd_buffers = (buffer_changes > _MOST_BUFFER_CHANGE * np.median(buffer_changes, 0)).any(1)

        return {
            id: replace(
                verdicts[n],
                fault="" if trust[n] else fault(reputations[n], is_copy=not votes[n]),
                scale=float(scales[n]),
                weight=float(factors[n]),
                ignore_buffers=bool(verdicts[n].ignore_buffers or odd_buffers[n] or not trust[n]),
                reputation=replace(reputations[n], origin=to_text(position + steps[n])),
                position=next_position,
            )
            for n, id in enumerate(ids)
        }


def _summarize(round: RoundReview, device: str) -> tuple[Sketch, float, list[float]]:
    """A sketch of an update's parameters, their squared norm, and how far each buffer moved."""
    update = round.read(device)
    changes = [
        math.sqrt(squared_distance(update[name], tensor))
        for name, tensor in round.base.items()
        if name not in round.parameters and tensor.dtype.kind == "f"
    ]
    return sketch(update, round.parameters), _squared_norm(update, round), changes


def _squared_norm(weights: Weights, round: RoundReview) -> float:
    return sum(squared_norm(weights[name]) for name in sorted(round.parameters))


def _cosines_with_model(round: RoundReview, squares: Floats) -> Floats:
    """By the law of cosines, since they are too small to be read from sketches."""
    base = _squared_norm(round.base, round)
    norms = np.array([each.size.norm for each in round.verdicts.values()])
    cosines: Floats = (squares - base - norms**2) / np.maximum(2 * norms * math.sqrt(base), 1e-30)
    return cosines


def _relative_sizes(sizes: list[UpdateSize], earlier: list[UpdateSize]) -> Floats:
    """Each norm as a multiple of the median. A norm grows with about the root of the work."""
    everyone = sizes + earlier
    steps = np.array([size.workload.steps for size in everyone])
    steps = np.minimum(steps, _MOST_WORK * np.median(steps))
    rates = np.array([size.norm for size in everyone]) / np.sqrt(steps)
    optimizers = np.array([size.workload.optimizer for size in everyone])
    for optimizer in set(optimizers):
        rates[optimizers == optimizer] /= np.median(rates[optimizers == optimizer]) or 1
    relative: Floats = rates[: len(sizes)]
    return relative


def _votes(directions: Floats, parameters: int) -> Floats:
    """A minority of similar updates shares one vote, and a minority of identical ones has none."""
    votes = np.ones(len(directions))
    if parameters < _LEAST_PARAMETERS_TO_COMPARE:
        return votes
    for n, direction in enumerate(directions):
        cosines = directions @ direction
        if 1 < (similar := int((cosines > _SIMILAR_COSINE).sum())) <= len(directions) / 2:
            votes[n] = 0 if (cosines > _IDENTICAL_COSINE).sum() > 1 else 1 / similar
    return votes
