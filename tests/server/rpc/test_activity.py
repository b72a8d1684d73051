"""What the server and a device do between the messages of an order."""

import threading
import time

import numpy as np
import pytest

from fedflock_server.jobs.global_model import GlobalModel
from fedflock_server.web.observer import observe
from tests.server.rpc.harness import ScriptedWorker, until, workflow

pytestmark = pytest.mark.slow


async def test_a_device_that_has_its_model_is_shown_as_computing(field):
    await field.serve(workflow())
    device = field.device("pi", ScriptedWorker(free_rounds=0))
    await until(lambda: device.worker.received)
    runtime = field.server.transport.runtime
    await until(lambda: observe(runtime).devices[0].state == "computing")


async def test_the_server_answers_while_a_task_takes_its_parents_weights(field, monkeypatch):
    def start_slowly(model, weights):
        begun.set()
        assert may_end.wait(20), "the event loop is blocked"
        start_from(model, weights)

    begun, may_end, start_from = threading.Event(), threading.Event(), GlobalModel.start_from
    monkeypatch.setattr(GlobalModel, "start_from", start_slowly)
    settings = workflow()
    child = settings["tasks"]["task"] | {"after": ["task"], "init_from": "task"}
    settings["tasks"]["child"] = child
    await field.serve(settings)
    device = field.device("pi")
    await until(begun.is_set)
    field.device("late")
    await until(lambda: field.connected("late"))
    may_end.set()
    await field.finish()
    np.testing.assert_equal(device.worker.received[1], field.model)


async def test_an_abandoned_round_leaves_no_trace_in_the_top_k_residuals(field):
    def train(order, weights):
        rng = np.random.default_rng(order.round)
        return {n: w + rng.normal(0, 0.01, w.shape).astype(w.dtype) for n, w in weights.items()}

    def fail_once_in_round_2(order, weights):
        if order.round == 2 and failures:
            while "steady" in field.run.coordinator.roster.assignments:
                time.sleep(0.01)
            time.sleep(0.2)  # so that steady hears that its update has arrived
            raise failures.pop()
        return train(order, weights)

    models = []
    for failures in ([], [ValueError("a hiccup")]):
        field.out = field.folder / f"out-{len(failures)}"
        await field.serve(workflow(devices=2, max_rounds=3, codec="topk", quorum=1))
        field.device("steady", ScriptedWorker(script=train))
        field.device("pi", ScriptedWorker(script=fail_once_in_round_2))
        await field.finish()
        await field.close()
        models.append(field.model)
    assert not failures
    np.testing.assert_equal(*models)
