"""Builds the Learners of an app's task for a simulated fleet, and tries them before any round."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from fedflock.simulation.wrapping import wrapped_learners
from fedflock_client.learners.app_learner import AppLearner
from fedflock_client.learners.apps import app_builder
from fedflock_client.learners.base import Learner
from fedflock_client.learners.flower import FlowerLearner
from fedflock_common.apps.failures import AppError, DataError
from fedflock_common.apps.tensor_forms import first_difference, tensor_forms
from fedflock_common.config.user_code import absolute_reference
from fedflock_common.errors import InputError, naming_task
from fedflock_common.models.pretrained import without_pretrained
from fedflock_server.jobs.run import Run, open_store
from fedflock_server.workflow import Workflow
from fedflock_server.workflow.app import absolute_path

log = logging.getLogger("fedflock")

_FAULTS_OF_THE_CODE = (NameError, ImportError, SyntaxError)


def fleet_learners(run: Run, name: str) -> dict[str, Learner]:
    """By device. Raises InputError if the app cannot train or score on some device."""
    spec, learners = run.workflow.tasks[name], dict(_learners(run, name))
    if not learners:
        raise AppError(f"{spec.app} has no training rows")
    apps = {id: each for id, each in learners.items() if isinstance(each, AppLearner)}
    if apps and spec.devices_hold_out and not any(e.held_out_samples for e in apps.values()):
        raise AppError(
            "no device has validation rows. Return some from the app's `data`, or return "
            "(train, None) to have a tenth of the training rows held back"
        )
    forms = tensor_forms(run.models[name].state)
    for id in list(apps)[:1] if spec.data.is_shared else apps:
        if how := first_difference(forms, tensor_forms(apps[id].weight_shapes())):
            raise AppError(f"{id} builds another model than the server: {how}")
        try:
            apps[id].calibrate(spec.training[0])
        except InputError as error:
            raise AppError(error if spec.data.is_shared else f"on {id}, {error}") from error
    if apps:
        max(apps.values(), key=lambda each: each.held_out_samples).check(spec.reported_metric)
    return wrapped_learners(run, name, learners)


def try_app(workflow: Workflow, name: str) -> str | None:
    """Raise InputError if the app is wrong. Return a note if its data is not there to try it on."""
    spec = workflow.tasks[name].model_copy(update={"after": [], "init_from": None})
    alone = workflow.model_copy(update={"tasks": {name: spec}})
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(open_store(alone, Path(folder), "virtual")) as store,
    ):
        run = Run(alone, store, {}, "virtual")
        with naming_task(name):
            try:
                first = next(iter(fleet_learners(run, name).values()))
                if isinstance(first, FlowerLearner):
                    log.info("%s: calling one device's fit and evaluate, once each", name)
                    first.try_out(run.models[name].state, spec.reported_metric)
                    return next(iter(first.findings().values()), None)
            except DataError as error:
                if spec.data.path or isinstance(error.__cause__, _FAULTS_OF_THE_CODE):
                    raise
                return (
                    f"its loss and metrics were not tried, since it has no data here: {error}. "
                    f"To try them, add --set tasks.{name}.data=PATH"
                )
    return None


def _learners(run: Run, name: str) -> Iterator[tuple[str, Learner]]:
    workflow, spec = run.workflow, run.workflow.tasks[name]
    reference = absolute_reference(spec.code, workflow.folder)
    with without_pretrained():
        builder = app_builder(run.task_message(name), reference, run.share_message(0))
    for index, id in enumerate(workflow.fleet.ids):
        path = absolute_path(spec.data.of_device(index), workflow.folder)
        try:
            learner = builder.build(path, index, spec.data.is_shared)
        except InputError as error:
            if spec.data.is_shared:
                raise
            raise AppError(f"on {id}, {error}") from error
        if learner:
            yield id, learner
