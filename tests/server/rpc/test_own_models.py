"""Users' models train on real devices."""

import numpy as np
import pytest

from tests.fedflock.own_models.conftest import ZOO
from tests.server.rpc.harness import outcomes, workflow


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Tokens", "python_observers", "Buffers"])
async def test_it_trains_with_the_default_selector(field, tmp_path, name):
    ids, model, data = np.arange(600).reshape(100, 6) % 29, f"{ZOO}:{name}", tmp_path / "ids.npz"
    np.savez(data, x=ids, y=ids[:, 0] % 2)
    task = {"dataset": {"label": "y"}, "model": model, "selector": "adaptive", "max_rounds": 2}
    await field.serve(workflow(**task, deadline_s=80, report_window_s=80))
    field.device("a", real=True, data={"task": str(data)}, models=[model])

    assert [outcomes(round) for round in await field.finish()] == [{"a": "accepted"}] * 2
    assert all(np.isfinite(tensor).all() for key, tensor in field.model.items() if key != "mask")
