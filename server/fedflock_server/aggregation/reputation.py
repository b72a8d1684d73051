"""Two signs of poisoning that show only over several of a device's updates.

- Response. Gradient descent is a contraction: after the others have moved the model in some
  direction, an honest device pulls less in that direction than before. One that flips the sign of
  its update pulls more.
- Dissent. A device with flipped labels keeps pulling against a majority that agrees.

Updates are given as `directions`: one sketch of length 1 in each row.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median_high

import numpy as np
from numpy.typing import NDArray

from fedflock_server.aggregation.sketch import Sketch, from_text, to_text, unit

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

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


@dataclass(frozen=True)
class Reputation:
    """What the robust rule remembers of one device's updates."""

    score: float = 0.0
    """A moving average of how much less it pulls along the other devices' steps, as a cosine."""
    evidence: float = 0.0
    """The weight of that average against a new measurement."""
    count: int = 0
    """The number of measurements in it."""
    agreement: float = 0.0
    """A moving average of the cosine between its update and the rest of its round."""
    dissent: float = 0.0
    """From 0 to 1: how clearly it has pulled against a majority which agreed."""
    direction: str = ""
    """A sketch of its last update."""
    origin: str = ""
    """`Verdict.position` before that update, plus that update's own part of its round's step."""


def with_responses(
    last: Sequence[Reputation | None], position: Sketch, directions: Floats, copies: Flags
) -> list[Reputation]:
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
    reputations = [Reputation(direction=to_text(each)) for each in directions]
    for n, old in enumerate(last):
        if old:
            value = -1.0 if copies[n] else measured[n]
            weight = max(shared, abs(value) - _SMALL_OWN_RESPONSE, _LEAST_EVIDENCE)
            score = (old.evidence * old.score + weight * value) / (old.evidence + weight)
            evidence = min(old.evidence + weight, _MOST_EVIDENCE)
            reputations[n] = replace(
                reputations[n], score=score, evidence=evidence, count=old.count + 1
            )
    return reputations


def with_dissent(
    reputations: Sequence[Reputation],
    last: Sequence[Reputation | None],
    directions: Floats,
    suspect: Flags,
    large: Flags,
) -> list[Reputation]:
    """Find the `suspect` devices that keep pulling against a majority which agrees.

    After the first rounds, honest updates are nearly orthogonal. The majority agrees only while it
    undoes an attack, so dissent fades only slowly, and not while the device's updates are large.
    """
    total, before = directions.sum(0), [old or Reputation() for old in last]
    agreements = [
        old.agreement + _AGREEMENT_SMOOTHING * (float(own @ unit(total - own)) - old.agreement)
        for old, own in zip(before, directions, strict=True)
    ]
    majority, result = float(np.median(agreements)), []
    for n, (new, old, agreement) in enumerate(zip(reputations, before, agreements, strict=True)):
        dissent = float(np.interp(min(majority, -agreement), _DISSENT_COSINES, (0, 1)))
        if new.count < _LEAST_UPDATES_TO_DISSENT or not suspect[n]:
            dissent = 0.0
        dissent = max(dissent, old.dissent * (1 if large[n] else _DISSENT_DECAY))
        result.append(replace(new, agreement=agreement, dissent=dissent))
    return result


def earned_trust(reputations: Sequence[Reputation]) -> Floats:
    """0 for a device that does not respond to the model, 1 near the median, or NaN if unknown."""
    scores = np.array([each.score if each.count else np.nan for each in reputations])
    usual = median_high([each.score for each in reputations if each.count] or [0.0])
    if usual < _LEAST_USUAL_RESPONSE:  # as when training leaves a saddle point
        return np.full(len(scores), np.nan)
    noise = _RESPONSE_NOISE / np.maximum([each.count for each in reputations], 1)
    trust: Floats = np.clip((scores + noise) / (_TRUSTED_RESPONSE * usual), 0, 1)
    return trust


def fault(reputation: Reputation, is_copy: bool) -> str:
    if reputation.count < _LEAST_RESPONSES_TO_BLAME or reputation.score >= _FAULTY_RESPONSE:
        return ""
    if is_copy:
        return "its updates are the same as another device's, as when devices collude"
    return "its updates go against gradient descent, as poisoned ones do"
