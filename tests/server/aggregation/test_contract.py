"""What every registered aggregation rule and server optimizer must do."""

import numpy as np
import pytest

from fedflock_common.tensors.weights import check_like, decode, encode
from fedflock_server.aggregation import AGGREGATION_RULES, SERVER_OPTIMIZERS

OPTIMIZERS = {name: kind() for name, kind in SERVER_OPTIMIZERS.items()}
OPTIMIZERS["fedavg with momentum"] = SERVER_OPTIMIZERS["fedavg"](momentum=0.5)


def read_only(value, **others):
    weights = {"matrix": np.full((2, 3), value, np.float32), "scalar": np.array(value, np.float16)}
    return decode(encode(weights | others))


@pytest.mark.parametrize("rule", AGGREGATION_RULES)
def test_a_rule_keeps_the_models_form_and_stays_among_the_updates(rule):
    base = read_only(0, counter=np.array(0))
    aggregator = AGGREGATION_RULES[rule]().start(base)
    for value, weight in [(2, 0.5), (3, 0.2), (4, 0.3)]:
        aggregator.add(read_only(value, counter=np.array(value)), weight)
    check_like(result := aggregator.result(), base)
    assert all(((tensor >= 2) & (tensor <= 4)).all() for tensor in result.values())


def descend(optimizer, steps, between=lambda state: state):
    """Devices that always move a tenth of the way towards 1."""
    model, state = read_only(0), {}
    for _ in range(steps):
        aggregate = {n: np.asarray(t + (1 - t) / 10, t.dtype) for n, t in model.items()}
        stepped, state = optimizer.step(model, decode(encode(aggregate)), state)
        check_like(stepped, model)
        model, state = decode(encode(stepped)), between(state)
    return model


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_reaches_the_devices_optimum(name):
    model = descend(OPTIMIZERS[name], 400)
    assert all(np.allclose(tensor, 1, atol=0.02) for tensor in model.values())


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_goes_on_the_same_from_its_saved_state(name):
    saved = descend(OPTIMIZERS[name], 5, lambda state: decode(encode(state)))
    np.testing.assert_equal(saved, descend(OPTIMIZERS[name], 5))
