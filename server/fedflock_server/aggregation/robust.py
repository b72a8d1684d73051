"""A mean that withstands poisoned updates, also where honest devices' data differs.

Medians and Krum discard the updates that are farthest from the rest, which under label skew are
mostly honest. This rule clips every update to about the median size, and takes weight only from
one that shows a sign of poisoning:

- Gradient descent is a contraction: after the others have moved the model in some direction, an
  honest device pulls less in that direction than before. One that flips its sign pulls more.
- An update from flipped labels is large, and points against the weights that the model has learnt.
- Colluding devices send nearly the same update.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median_high

import numpy as np
from numpy.typing import NDArray

from fedflock_common.tensors.weights import Weights
from fedflock_server.aggregation.base import RoundReview
from fedflock_server.aggregation.mean import Mean
from fedflock_server.aggregation.screening import (
    Response,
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
_SIMILAR_COSINE, _IDENTICAL_COSINE = 0.9, 0.999
_LEAST_PARAMETERS_TO_COMPARE = 100
"""In a smaller model, honest updates are often parallel by chance."""

# A response is a cosine, and so are these.
_SMALL_MEDIAN_RESPONSE, _SMALL_OWN_RESPONSE = 0.03, 0.1
_LEAST_EVIDENCE, _MOST_EVIDENCE = 0.005, 0.7
_RESPONSE_NOISE = 0.1
_LEAST_USUAL_RESPONSE = 0.02
_TRUSTED_RESPONSE = 0.2
"""As a share of the median response."""
_FAULTY_RESPONSE = -0.05
_LEAST_RESPONSES_TO_BLAME = 5

_AGREEMENT_SMOOTHING = 0.3
_LEAST_UPDATES_TO_DISSENT = 8
_DISSENT_COSINES = (0.04, 0.08)
_DISSENT_DECAY = 0.98
_DISSENTING_WEIGHT = 0.1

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
        last = [round.responses.get(id) for id in ids]
        responses = _next_responses(last, position, directions, copies=votes == 0)

        responses = _with_dissent(responses, last, directions, sizes)

        earned = _earned_trust(responses)
        trust = np.nan_to_num(earned, nan=1.0) * votes
        trust *= np.where(earned == 1, 1, _OUTLYING_SIZE / np.maximum(sizes, _OUTLYING_SIZE)) ** 2
        trust *= [1 - (1 - _DISSENTING_WEIGHT) * each.dissent for each in responses]
        opposing = _cosines_with_model(round, squares) < _OPPOSING_COSINE
        trust[opposing & (sizes > _CLIPPED_SIZE)] *= _OPPOSING_WEIGHT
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
                fault="" if trust[n] else _fault(responses[n], is_copy=not votes[n]),
                scale=float(scales[n]),
                weight=float(factors[n]),
                ignore_buffers=bool(verdicts[n].ignore_buffers or odd_buffers[n] or not trust[n]),
                response=replace(responses[n], origin=to_text(position + steps[n])),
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


def _next_responses(
    last: Sequence[Response | None], position: Sketch, directions: Floats, copies: NDArray[np.bool_]
) -> list[Response]:
    """Measure how much less each device pulls along the steps that the others have made since.

    Near convergence that is mostly noise, so a measurement counts by the size of its round's
    median, or by its own size.
    """
    measured = {
        n: float(unit(from_text(old.direction) - new) @ unit(position - from_text(old.origin)))
        for n, (old, new) in enumerate(zip(last, directions, strict=True))
        if old
    }
    shared = median_high(measured.values() or [0.0]) - _SMALL_MEDIAN_RESPONSE
    responses = [Response(direction=to_text(each)) for each in directions]
    for n, old in enumerate(last):
        if old:
            value = -1.0 if copies[n] else measured[n]
            weight = max(shared, abs(value) - _SMALL_OWN_RESPONSE, _LEAST_EVIDENCE)
            score = (old.evidence * old.score + weight * value) / (old.evidence + weight)
            evidence = min(old.evidence + weight, _MOST_EVIDENCE)
            responses[n] = replace(
                responses[n], score=score, evidence=evidence, count=old.count + 1
            )
    return responses


def _with_dissent(
    responses: Sequence[Response], last: Sequence[Response | None], directions: Floats, sizes: Floats
) -> list[Response]:
    """Find devices that keep pulling against a majority which agrees.

    After the first rounds, honest updates are nearly orthogonal. The majority agrees only while it
    undoes an attack, so dissent fades only slowly, and not while the device's updates are large.
    """
    total, before = directions.sum(0), [old or Response() for old in last]
    agreements = [
        old.agreement + _AGREEMENT_SMOOTHING * (float(own @ unit(total - own)) - old.agreement)
        for old, own in zip(before, directions, strict=True)
    ]
    majority, result = float(np.median(agreements)), []
    for new, old, agreement, size in zip(responses, before, agreements, sizes, strict=True):
        dissent = float(np.interp(min(majority, -agreement), _DISSENT_COSINES, (0, 1)))
        # An honest device that the model already favours disagrees too, but its updates are small.
        if new.count < _LEAST_UPDATES_TO_DISSENT or size < 1:
            dissent = 0.0
        dissent = max(dissent, old.dissent * (1 if size > _CLIPPED_SIZE else _DISSENT_DECAY))
        result.append(replace(new, agreement=agreement, dissent=dissent))
    return result


def _earned_trust(responses: Sequence[Response]) -> Floats:
    """0 for a device that does not respond to the model, 1 near the median, or NaN if unknown."""
    scores = np.array([each.score if each.count else np.nan for each in responses])
    usual = median_high([each.score for each in responses if each.count] or [0.0])
    if usual < _LEAST_USUAL_RESPONSE:  # as when training leaves a saddle point
        return np.full(len(scores), np.nan)
    noise = _RESPONSE_NOISE / np.maximum([each.count for each in responses], 1)
    trust: Floats = np.clip((scores + noise) / (_TRUSTED_RESPONSE * usual), 0, 1)
    return trust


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
