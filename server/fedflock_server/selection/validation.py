"""Checks of what a selector returns. It may be a user's own code, so its errors name it."""

import math
import operator
import traceback
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from fedflock_common.errors import FedflockError
from fedflock_server.selection.base import Choice, Probe


@contextmanager
def selector_errors(task: str, selector: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = "" if frame.filename == __file__ else f" at {frame.filename}:{frame.lineno}"
        raise FedflockError(
            f"{task}: selector {selector} failed{place}: {type(error).__name__}: {error}"
        ) from error


def checked_probe(probe: object, candidates: Collection[str]) -> Probe:
    if not isinstance(probe, Probe):
        raise TypeError(f"to_probe must return a Probe, not {probe!r:.60}")
    devices = list(probe.devices)
    _check_candidates(devices, candidates)
    if devices and probe.batches < 1:
        raise ValueError("a probe needs at least one batch")
    return Probe(sorted(set(devices)), operator.index(probe.batches))


def checked_choice(choice: object, candidates: Collection[str]) -> Choice:
    """Returns a copy in plain types, so that nothing in it can fail outside `selector_errors`."""
    if not isinstance(choice, Choice) or not isinstance(choice.reasons, Mapping):
        raise TypeError(f"choose must return Choice({{id: reason}}), not {choice!r:.60}")
    if not choice.reasons:
        raise ValueError("it chose no device")
    _check_candidates([*choice.reasons, *choice.background_probes], candidates)
    notes = {str(name): float(value) for name, value in choice.notes.items()}
    samples = {str(id): operator.index(number) for id, number in choice.samples.items()}
    weights = {str(id): float(weight) for id, weight in choice.weights.items()}
    if not all(0 < figure < 2**63 for figure in [*samples.values(), *weights.values()]):
        raise ValueError("`samples` and `weights` must be above 0, and finite")
    if weights and weights.keys() != choice.reasons.keys():
        raise ValueError("`weights` must name exactly the chosen devices")
    if not 0 <= choice.momentum < 1:
        raise ValueError("`momentum` must lie between 0 and 1")
    rates = {str(id): float(rate) for id, rate in choice.learning_rates.items()}
    if not all(0 < rate <= 100 for rate in [*rates.values(), choice.server_rate]):
        raise ValueError("`learning_rates` and `server_rate` must be above 0, and at most 100")
    if not 0 <= choice.max_gradient_norm <= 1e6:
        raise ValueError("`max_gradient_norm` must lie between 0 and 1000000")
    return Choice(
        {str(id): str(reason) for id, reason in choice.reasons.items()},
        None if choice.enough is None else operator.index(choice.enough),
        {name: value for name, value in notes.items() if math.isfinite(value)},  # JSON has no NaN
        samples,
        weights,
        float(choice.momentum),
        bool(choice.overlap),
        rates,
        float(choice.max_gradient_norm),
        float(choice.server_rate),
        bool(choice.score_first),
        sorted(set(choice.background_probes) - choice.reasons.keys()),
        max(0.0, float(choice.wait_for_absent_s)),
        float(choice.time_limit_s) if 0 < choice.time_limit_s < math.inf else 0.0,
    )


def _check_candidates(named: Collection[str], candidates: Collection[str]) -> None:
    if unknown := [id for id in named if id not in candidates]:
        raise ValueError(f"it named {unknown[0]!r:.60}, which is not among this round's candidates")
