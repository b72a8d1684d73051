"""Finds a device that records in other units than the rest of the fleet.

A device is compared with each peer on the classes that both hold, in the same proportions, so that
label skew makes no difference. A column is at fault only if it differs in the same way from over
two thirds of the peers, by more than calibration, the site or chance would explain.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedflock_common.data.own_data.conversion import integer_quantities, quantities
from fedflock_common.data.own_data.description import Description
from fedflock_common.data.own_data.layout import Layout
from fedflock_common.data.own_data.names import listing, name_key

Floats = NDArray[np.float64]

FEWEST_PEERS = 2
_LEAST_FACTOR = 4.5
"""Healthy gains of 0.5 and 2 are a factor of 4 apart."""
_LEAST_COARSE_FACTOR = 25
"""For a comparison of all samples together, where label skew can explain a large factor."""
_LEAST_OFFSET = 8
"""In standard deviations."""
_FEWEST_IN_CONSENSUS, _CONSENSUS_FACTOR, _CONSENSUS_OFFSET = 4, 2.3, 4
"""Lower limits apply if this many peers agree closely, and most quantities differ from theirs."""
_GAIN_SLACK = 1.5
_FAHRENHEIT = [(1.8, 32.0), (1 / 1.8, -32 / 1.8)]
TEMPERATURE_SCALES = [*_FAHRENHEIT, (1.0, 273.15), (1.0, -273.15)]
"""The gains and offsets from Celsius to Fahrenheit and Kelvin, and back."""
_COORDINATES = {"lat", "latitude", "lon", "long", "lng", "longitude"}


@dataclass(frozen=True, eq=False)
class UnitProfile:
    """A device's counts, means and deviations: three rows, with a column for each quantity.

    The quantities are the layout's numeric columns or its channels, and a regression's label.
    """

    overall: Floats
    by_class: Mapping[str, Floats]
    classes: frozenset[str]

    @classmethod
    def of(cls, description: Description, layout: Layout) -> "UnitProfile":
        """The description must fit the layout."""
        moments = [*description.channels, *(c.moments for c in description.columns)]
        places = list(range(len(moments)))
        if layout.kind == "table":
            place = {name_key(column.name): n for n, column in enumerate(description.columns)}
            places = [place[name_key(c.name)] for c in layout.columns if not c.categories]
        if not layout.classes:
            places.append(len(moments))
        rows = [(m.count, m.mean, m.deviation) for m in [*moments, description.label]]
        by_class = {
            name_key(each.name): np.array([each.counts, each.means, each.deviations])[:, places]
            for each in description.by_class
        }
        overall, integers = np.array(rows).T[:, places], integer_quantities(layout)
        for each in (overall, *by_class.values()):
            each[:, integers] = 0  # with no samples, they are not compared
        return cls(overall, by_class, frozenset(map(name_key, description.classes)))


@dataclass(frozen=True, eq=False)
class UnitFault:
    """The quantities that a device seems to have in other units."""

    quantities: NDArray[np.int64]
    cause: str


@dataclass(frozen=True)
class _Comparison:
    """A device beside its peers. Each array has a row for each peer, and a column a quantity."""

    weight: Floats
    """The reciprocal of the variance of a difference of means, in units of one sample's."""
    mean: Floats
    deviation: Floats
    peer_mean: Floats
    peer_deviation: Floats
    unevenness: Floats
    """The standard deviation, among the classes, of the logarithm of the factor between sizes."""

    @classmethod
    def of(cls, own: Floats, peers: Floats) -> "_Comparison":
        """`own` is classes x 3 x quantities, and `peers` has such an array for each peer."""
        counts, peer_counts = own[None, :, 0], peers[:, :, 0]
        weights = counts * peer_counts / (counts + peer_counts).clip(1)
        total = weights.sum(1)
        shares = weights / total.clip(1e-9)[:, None]

        def mixed(moments: Floats) -> tuple[Floats, Floats]:
            means, deviations = moments[:, :, 1], moments[:, :, 2]
            mean = (shares * means).sum(1)
            return mean, np.sqrt((shares * (deviations**2 + (means - mean[:, None]) ** 2)).sum(1))

        sizes = [np.hypot(m[:, :, 1], m[:, :, 2]).clip(1e-300) for m in (own[None], peers)]
        logs = np.log(sizes[0]) - np.log(sizes[1])
        centred = logs - (shares * logs).sum(1, keepdims=True)
        return cls(total, *mixed(own[None]), *mixed(peers), np.sqrt((shares * centred**2).sum(1)))

    @property
    def is_valid(self) -> NDArray[np.bool_]:
        """A constant, such as a site's altitude, tells nothing about units."""
        varies = self.deviation > 1e-9 * abs(self.mean)
        return (self.weight >= 2) & varies & (self.peer_deviation > 1e-9 * abs(self.peer_mean))

    def factors(self) -> Floats:
        """The logarithm of the factor by which both the size and the spread of values differ."""
        size = np.hypot(self.mean, self.deviation) / np.hypot(self.peer_mean, self.peer_deviation)
        logs = np.log([size, self.deviation / self.peer_deviation])
        return np.asarray(logs.min(0).clip(0) + logs.max(0).clip(None, 0))

    def offsets(self) -> Floats:
        """The difference of the means that no plausible gain explains."""
        ratio = self.deviation / self.peer_deviation
        slack = _GAIN_SLACK * np.exp(1 / np.sqrt(self.weight))
        ends = self.peer_mean * [ratio.clip(None, 1) / slack, ratio.clip(1) * slack]
        return np.asarray(self.mean - self.mean.clip(ends.min(0), ends.max(0)))


def other_units(own: UnitProfile, peers: Sequence[UnitProfile], layout: Layout) -> UnitFault | None:
    """Find the columns that a device seems to have in other units, if it has any."""
    if len(peers) < FEWEST_PEERS or layout.kind == "images":  # pixels have but one unit
        return None
    names, absent = quantities(layout), np.zeros_like(own.overall)
    alike = [peer for peer in peers if own.by_class.keys() & peer.by_class.keys()]
    if by_class := len(alike) >= FEWEST_PEERS:
        theirs = [[peer.by_class.get(key, absent) for key in own.by_class] for peer in alike]
        pair = _Comparison.of(np.array([*own.by_class.values()]), np.array(theirs))
    else:
        alike = [peer for peer in peers if own.classes <= peer.classes]
        if len(alike) < FEWEST_PEERS:
            return None
        pair = _Comparison.of(own.overall[None], np.array([[peer.overall] for peer in alike]))
    with np.errstate(all="ignore"):
        scaled = _scaled(pair, _LEAST_FACTOR if by_class else _LEAST_COARSE_FACTOR)
        usual = np.maximum(
            _usual_spread([own, *alike]), np.maximum(pair.deviation, pair.peer_deviation)
        )
        shifted = _agreed(pair.offsets(), _LEAST_OFFSET * usual, pair)
        if by_class:
            shifted |= _in_fahrenheit(pair, names)
        if by_class and len(alike) >= _FEWEST_IN_CONSENSUS:
            scaled |= _against_consensus(pair.factors(), np.log(_CONSENSUS_FACTOR), pair)
            shifted |= _against_consensus(pair.offsets() / usual, _CONSENSUS_OFFSET, pair)
    shifted &= [name_key(name) not in _COORDINATES for name in names]
    faulty = np.flatnonzero(scaled | shifted)
    # Without moments by class, a single sparse column can differ greatly by chance.
    if not len(faulty) or (not by_class and 2 * len(faulty) <= len(names)):
        return None
    return UnitFault(faulty, _explanation(pair, faulty, scaled, names, layout))


def _scaled(pair: _Comparison, least_factor: float) -> NDArray[np.bool_]:
    """Whether each quantity is multiplied by a constant."""
    factors, valid = pair.factors(), pair.is_valid
    least = np.log(least_factor) + 1.5 / np.sqrt(pair.weight)
    if 2 * (scaled := _agreed(factors, least, pair)).sum() > valid.any(0).sum():
        return scaled
    # Other units change every class alike, and leave the other columns as they are. Where that is
    # not so, as with sensors that drift or age, a column must stand out further.
    is_usual = valid & ~scaled
    drift = abs(factors).sum(1, where=is_usual) / is_usual.sum(1).clip(1)
    return _agreed(factors, least + 2 * (pair.unevenness + drift[:, None]), pair)


def _against_consensus(differences: Floats, least: float, pair: _Comparison) -> NDArray[np.bool_]:
    """The quantities that differ by `least`, if most do, and from every peer by about as much."""
    valid = pair.is_valid
    found = _agreed(differences, least * (1 + 0.5 / np.sqrt(pair.weight)), pair)
    typical = [np.median(abs(row[v])) for row, v in zip(differences, valid, strict=True) if v.any()]
    if len(typical) < _FEWEST_IN_CONSENSUS or 2 * found.sum() <= max(valid.any(0).sum(), 2):
        return np.zeros_like(found)
    low, high = np.quantile(typical, [0.1, 0.9])
    return np.asarray(found & (high < 1.2 * low))


def _in_fahrenheit(pair: _Comparison, names: Sequence[str]) -> NDArray[np.bool_]:
    """Whether each quantity is far from the peers', but agrees if converted to or from Fahrenheit.

    A gain could do that by chance. So the column's name must say that it is a temperature, or else
    its spread must agree too, on a device whose other columns have no gain.
    """
    valid = pair.is_valid
    has_no_gain = valid.any() and np.median(abs(pair.factors()[valid])) < np.log(1.25)
    is_named = np.array(["temp" in name_key(name) for name in names], bool)
    gap = abs(pair.mean - pair.peer_mean)
    is_far = gap > np.maximum(15, 2 * (pair.deviation + pair.peer_deviation))
    found = np.zeros(len(names), bool)
    for gain, offset in _FAHRENHEIT:
        is_near = abs((pair.mean - offset) / gain - pair.peer_mean) < gap / 5
        spread = abs(np.log(pair.deviation / gain / pair.peer_deviation))
        fits = is_far & is_near & (is_named | (has_no_gain & (spread < np.log(1.3))))
        found |= _agreed(fits.astype(float), np.zeros(1), pair)
    return found


def _usual_spread(devices: Sequence[UnitProfile]) -> Floats:
    """The spread of each quantity within a device, or between them if that is larger."""
    means, deviations = np.array([peer.overall[1:] for peer in devices]).transpose(1, 0, 2)
    between = 1.5 * np.median(abs(means - np.median(means, 0)), 0)
    within = np.minimum(deviations.max(0), 3 * np.median(deviations, 0))  # one may be faulty
    return np.asarray(np.maximum(between, within))


def _agreed(differences: Floats, least: Floats, pair: _Comparison) -> NDArray[np.bool_]:
    """Whether over two thirds of the comparable peers differ by `least`, in the same direction."""
    valid = pair.is_valid
    votes = np.max([(valid & (sign * differences > least)).sum(0) for sign in (1, -1)], 0)
    return np.asarray((votes >= FEWEST_PEERS) & (3 * votes > 2 * valid.sum(0)))


def _explanation(
    pair: _Comparison,
    faulty: NDArray[np.int64],
    scaled: NDArray[np.bool_],
    names: Sequence[str],
    layout: Layout,
) -> str:
    first = faulty[0]
    valid = pair.is_valid[:, first]
    mean, peer_mean = (np.median(each[valid, first]) for each in (pair.mean, pair.peer_mean))
    how = f"lies around {mean:.4g}, and on the other devices around {peer_mean:.4g}"
    if scaled[first]:
        factor = np.median(pair.deviation[valid, first] / pair.peer_deviation[valid, first])
        how = f"is about {float(f'{factor:.2g}'):g} times what it is on the other devices"
    noun = "column" if layout.kind == "table" or len(layout.shape) == 1 else "channel"
    is_label = not layout.classes and first == len(names) - 1
    rest = listing((names[n] for n in faulty[1:]), 5)
    also = f" (also {rest})" if rest else ""
    return f"its {'label' if is_label else noun} {names[first]!r} {how}{also}"
