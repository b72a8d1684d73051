import numpy as np
import pytest

from fedflock_server.aggregation.fedadam import FedAdam


def test_two_steps_match_the_papers_rule_worked_by_hand():
    adam = FedAdam(learning_rate=0.1, beta1=0.5, beta2=0.75, tau=1)
    model, state = adam.step({"w": np.float32([0])}, {"w": np.float32([3])}, {})
    first = 0.1 * 1.5 / (3**0.5 + 1)  # m = 3 / 2, and v = 3 / 4 + 9 / 4
    assert model["w"] == pytest.approx([first])

    model, _ = adam.step(model, {"w": model["w"] - 1}, state)
    assert model["w"] == pytest.approx([first + 0.1 * 0.25 / (2.5**0.5 + 1)])
