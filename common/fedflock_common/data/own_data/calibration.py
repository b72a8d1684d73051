"""Estimates the gain and offset by which a device in other units differs from the fleet.

It fits a line through the means and deviations that the device and its peers have for the same
classes, by least absolute deviations. The simplest line that fits about as well as any is taken.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedflock_common.data.own_data import limits
from fedflock_common.data.own_data.conversion import Conversion
from fedflock_common.data.own_data.units import TEMPERATURE_SCALES, Floats, UnitProfile

_Line = tuple[float, float]
"""A gain and an offset."""

_SAME: _Line = (1.0, 0.0)
_KNOWN = [*((10.0**n, 0.0) for n in range(-9, 10) if n), *TEMPERATURE_SCALES]
_OVERALL_WEIGHT = 0.25
"""The moments of all classes together depend on their mix, but only they count zeros."""
_MOST_ERROR = 1.0
"""In the fleet's standard deviations. A conversion that leaves more does not explain the fault."""
_MOST_SEPARATE_FITS = 32


@dataclass(frozen=True)
class _Points:
    """Pairs of moments. Each array has a row for each moment, and a column for each quantity."""

    own: Floats
    fleet: Floats
    is_mean: Floats
    """1 for a mean, and 0 for a deviation, which an offset does not change."""
    weights: Floats

    @classmethod
    def of(cls, own: UnitProfile, peers: Sequence[UnitProfile]) -> "_Points":
        overall = np.array([peer.overall for peer in peers])
        pairs, counts = [(own.overall, _median(overall))], []
        for key, moments in own.by_class.items():
            if held := [peer.by_class[key] for peer in peers if key in peer.by_class]:
                pairs.append((moments, theirs := _median(np.array(held))))
                counts.append(np.sqrt(np.minimum(moments[0], theirs[0])))
        shares = [each / np.sum(counts, 0).clip(1) for each in counts]
        shares.insert(0, _OVERALL_WEIGHT * (own.overall[0] > 0))
        spread = np.sqrt(np.median(overall[:, 2], 0) ** 2 + overall[:, 1].var(0))
        varies = spread > 1e-9 * abs(overall[:, 1]).max(0)
        weights = np.repeat(shares, 2, 0) / np.sum(shares, 0).clip(1e-9) / 2
        weights = np.divide(weights, spread, np.zeros_like(weights), where=varies)
        ours, fleet = (np.concatenate([pair[side][1:] for pair in pairs]) for side in (0, 1))
        return cls(ours, fleet, np.resize([1.0, 0.0], (len(ours), 1)), weights)

    def take(self, chosen: NDArray[np.int64]) -> "_Points":
        own, fleet, weights = (each[:, chosen] for each in (self.own, self.fleet, self.weights))
        return _Points(own, fleet, self.is_mean, weights)

    def errors(self, line: _Line) -> Floats:
        """For each quantity, the mean error after conversion, in the fleet's deviations."""
        converted = (self.own - line[1] * self.is_mean) / line[0]
        return np.asarray((self.weights * abs(converted - self.fleet)).sum(0))

    def log_gains(self) -> Floats:
        """For each quantity, the logarithm of the ratio of the deviations, or NaN without any."""
        own, fleet = self.own[1::2], self.fleet[1::2]
        weights = self.weights[1::2] * (own > 0) * (fleet > 0)
        with np.errstate(all="ignore"):
            logs = np.nan_to_num(np.log(own / fleet))
            return np.asarray((weights * logs).sum(0) / weights.sum(0))

    def distances(self, line: _Line) -> Floats:
        """Like `errors`, but also large for a gain so high that it squeezes all values together."""
        squeeze: Floats = np.nan_to_num(abs(self.log_gains() - np.log(line[0])))
        return self.errors(line) + squeeze

    def simplest_line(self) -> _Line:
        logs = self.log_gains()
        gain = 1.0 if np.isnan(logs).all() else float(np.exp(np.nanmedian(logs)))

        def error(line: _Line) -> float:
            """The gain must be near that of the deviations, or it may just squeeze the values."""
            if (excess := line[0] / gain) > 2.5:
                return np.inf
            return float(self.errors(line).mean() + 0.25 * abs(np.log(excess)))

        is_mean = np.broadcast_to(self.is_mean, self.own.shape)
        (slope,) = self._solve([self.own], self.fleet)
        (offset,) = self._solve([is_mean], self.own - self.fleet)
        both = self._solve([self.own, is_mean], self.fleet)
        one_parameter = [(1.0, offset), *([(_rounded(1 / slope), 0.0)] if slope > 0 else [])]
        lines = [min(_KNOWN, key=error), min(one_parameter, key=error)]
        two_parameters = [(gain, self._solve([is_mean], self.own - gain * self.fleet)[0])]
        two_parameters += [(1 / both[0], -both[1] / both[0])] if both[0] > 0 else []
        lines.append(min(two_parameters, key=error))
        enough = 1.25 * min(map(error, lines)) + 0.05 + 0.25 / len(logs)
        return next(line for line in lines if error(line) <= enough)

    def _solve(self, columns: Sequence[Floats], target: Floats) -> list[float]:
        """Least absolute deviations, by iteratively reweighted least squares."""
        design = np.stack([(self.weights * column).ravel() for column in columns], 1)
        sizes = abs(design).max(0).clip(1e-300)
        design, goal = design / sizes, (self.weights * target).ravel()
        trust = np.ones(len(goal))
        for _ in range(30):
            solution = np.linalg.lstsq(design * trust[:, None], goal * trust, rcond=None)[0]
            trust = abs(design @ solution - goal).clip(1e-4) ** -0.5
        return [float(each) for each in solution / sizes]


def _rounded(gain: float) -> float:
    """A gain within 4% of a power of ten is taken to be that, and the rest a trait of the site."""
    power = float(10 ** np.round(np.log10(gain)))
    return power if abs(gain / power - 1) < 0.04 else gain


def _median(moments: Floats) -> Floats:
    """The total count, and the median mean and deviation of the peers that have samples."""
    has_samples = moments[:, :1] > 0
    medians = np.nanmedian(np.where(has_samples | ~has_samples.any(0), moments, np.nan), 0)
    return np.vstack([moments[:, 0].sum(0), medians[1:]])


def estimate_conversion(
    own: UnitProfile, peers: Sequence[UnitProfile], faulty: NDArray[np.int64], has_label: bool
) -> Conversion | None:
    """None if no gain and offset make the `faulty` quantities agree with the peers'.

    The others are converted with them if that suits them better, since a unit can change a column
    too little for it to be found faulty by itself.
    """
    if not any(own.by_class.keys() & peer.by_class.keys() for peer in peers):
        return None
    points = _Points.of(own, peers)
    common = points.take(faulty).simplest_line()
    advantage = points.distances(_SAME) - points.distances(common)
    is_measured = points.weights[2:].sum(0) > 0  # by class, which a column of mostly zeros is not
    is_converted = is_measured & (advantage > 1)
    is_converted[faulty] = True
    inputs, separate = slice(len(advantage) - has_label), faulty
    if 2 * is_converted[inputs].sum() > max(is_measured[inputs].sum(), 8):
        is_converted[inputs] |= (~is_measured | (advantage > -1))[inputs]
        separate = faulty[faulty >= inputs.stop]  # an input's own fit would erase its site's traits
    lines, after = np.where(is_converted[:, None], common, _SAME), points.errors(common)
    for quantity in separate[np.argsort(-after[separate])][:_MOST_SEPARATE_FITS]:
        single = points.take(np.array([quantity]))
        line = single.simplest_line()
        if single.distances(common)[0] > 2 * single.distances(line)[0] + 0.5:
            lines[quantity], after[quantity] = line, single.errors(line)[0]
    if np.median(after[faulty]) > _MOST_ERROR or abs(lines).max() > limits.MAX_MAGNITUDE:
        return None
    return Conversion(gains=lines[:, 0].tolist(), offsets=lines[:, 1].tolist())
