"""A mean that withstands poisoned updates, also where honest devices' data differs.

Medians and Krum discard the updates that are farthest from the rest, which under label skew are
mostly honest. This rule clips every update to about the median size, and takes weight only from
one that shows a sign of poisoning:

- Gradient descent is a contraction: after the model has moved in some direction, an honest device
  pulls less in that direction than it did before. One that flips its update's sign pulls more.
- An update from flipped labels is large, and points against the weights that the model has learnt.
- Colluding devices send nearly the same update.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedflock_server.aggregation.base import RoundReview
from fedflock_server.aggregation.mean import Mean
from fedflock_server.aggregation.screening import Response, UpdateSize, Verdict, squared_distance
from fedflock_server.aggregation.sketch import Sketch, from_text, sketch, to_text, unit

Floats = NDArray[np.float64]

# These six are multiples of the cohort's median.
_MOST_WEIGHT = 2.0
_MOST_WORK = 4.0
_CLIPPED_SIZE = 1.25
_LARGE_SIZE = 1.5
_OUTLYING_SIZE = 3.0
"""Beyond this, an update's weight falls with the square of its size."""
_MOST_BUFFER_CHANGE = 5.0

_OPPOSING_COSINE = -0.05
_OPPOSING_WEIGHT = 0.25
_SIMILAR_COSINE, _IDENTICAL_COSINE = 0.9, 0.999
_LEAST_PARAMETERS_TO_COMPARE = 100
"""In a smaller model, honest updates are often parallel by chance."""

_SMOOTHING = 0.15
_RESPONSE_NOISE = 0.1
_LEAST_USUAL_RESPONSE = 0.02
_TRUSTED_RESPONSE = 0.4
"""As a share of the median response."""
_FAULTY_RESPONSE = -0.08
_LEAST_RESPONSES_TO_BLAME = 5
_LEAST_TRUST = 1e-6
"""It keeps the sum of the weights above 0."""


class Robust(Mean):
    """Aggregates by a clipped mean that gives no weight to updates which look poisoned."""

    needs_guards = True

    def review(self, round: RoundReview) -> Mapping[str, Verdict]:
        ids, verdicts = list(round.verdicts), list(round.verdicts.values())
        model = sketch(round.base, round.parameters)
        sketches, buffer_changes = zip(*(_summarize(round, id) for id in ids), strict=True)
        deltas = np.array(sketches) - model
        directions = np.array([unit(delta) for delta in deltas])
        sizes = _relative_sizes([each.size for each in verdicts], list(round.earlier.values()))
        votes = _votes(directions, sum(round.base[name].size for name in round.parameters))
        responses = [
            _next_response(round.responses.get(id), model, directions[n], is_copy=not votes[n])
            for n, id in enumerate(ids)
        ]

        trust = _trust(responses) * votes
        trust *= (_OUTLYING_SIZE / np.maximum(sizes, _OUTLYING_SIZE)) ** 2
        opposing = (sizes > _LARGE_SIZE) & (directions @ unit(model) < _OPPOSING_COSINE)
        trust[opposing] *= _OPPOSING_WEIGHT
        claimed = np.array([round.weights[id] for id in ids])
        factors = np.minimum(1, _MOST_WEIGHT * np.median(claimed) / claimed)
        factors *= np.maximum(trust, _LEAST_TRUST)
        # An update without trust is scaled to nothing, in case its round has no other.
        scales = (trust > 0) * _CLIPPED_SIZE / np.maximum(sizes, _CLIPPED_SIZE)
        scales = np.minimum(scales, [each.scale for each in verdicts])
        steps = deltas * (scales * claimed * factors / (claimed @ factors))[:, None]
        changes = np.array(buffer_changes)
        odd_buffers = (changes > _MOST_BUFFER_CHANGE * np.median(changes, 0)).any(1)

        return {
            id: replace(
                verdicts[n],
                fault="" if trust[n] else _fault(responses[n], is_copy=not votes[n]),
                scale=float(scales[n]),
                weight=float(factors[n]),
                ignore_buffers=bool(verdicts[n].ignore_buffers or odd_buffers[n] or not trust[n]),
                response=replace(responses[n], origin=to_text(model + steps[n])),
            )
            for n, id in enumerate(ids)
        }


def _summarize(round: RoundReview, device: str) -> tuple[Sketch, list[float]]:
    """A sketch of an update's parameters, and how far each of its buffers has moved."""
    update = round.read(device)
    changes = [
        math.sqrt(squared_distance(update[name], tensor))
        for name, tensor in round.base.items()
        if name not in round.parameters and tensor.dtype.kind == "f"
    ]
    return sketch(update, round.parameters), changes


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


def _next_response(
    last: Response | None, model: Sketch, direction: Sketch, is_copy: bool
) -> Response:
    if last is None:
        return Response(direction=to_text(direction))
    moved = unit(model - from_text(last.origin))
    pulls_less = -1.0 if is_copy else float(unit(from_text(last.direction) - direction) @ moved)
    share = max(_SMOOTHING, 1 / (last.count + 1))
    score = (1 - share) * last.score + share * pulls_less
    return Response(score, last.count + 1, to_text(direction))


def _trust(responses: Sequence[Response]) -> Floats:
    """From 0 for a device that does not respond to the model, to 1 for one near the median."""
    scores = np.array([each.score if each.count else np.nan for each in responses])
    known = np.sort(scores[~np.isnan(scores)])
    usual = known[len(known) // 2] if len(known) else 0
    if usual < _LEAST_USUAL_RESPONSE:  # as when training leaves a saddle point
        return np.ones(len(scores))
    noise = _RESPONSE_NOISE / np.maximum([each.count for each in responses], 1)
    trust: Floats = np.clip((scores + noise) / (_TRUSTED_RESPONSE * usual), 0, 1)
    return np.nan_to_num(trust, nan=1.0)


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


def _fault(response: Response, is_copy: bool) -> str:
    if response.count < _LEAST_RESPONSES_TO_BLAME or response.score >= _FAULTY_RESPONSE:
        return ""
    if is_copy:
        return "its updates are the same as another device's, as when devices collude"
    return "its updates go against gradient descent, as poisoned ones do"
