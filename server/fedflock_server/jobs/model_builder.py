"""Builds the global model of each task of a run, from its settings, data and checkpoint."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from pydantic import TypeAdapter

from fedflock_common.config.user_code import absolute_reference
from fedflock_common.data.datasets import Dataset
from fedflock_common.data.own_data import (
    Description,
    Layout,
    Source,
    builtin_layout,
    negotiate_layout,
    open_source,
)
from fedflock_common.data.own_data.agreement import with_scaling_of
from fedflock_common.data.own_data.array_names import Part
from fedflock_common.data.own_data.holdout import augmentation_finding
from fedflock_common.data.own_data.spec import Split
from fedflock_common.data.transforms import with_layout
from fedflock_common.errors import InputError, naming_task
from fedflock_common.io.disk_cache import DiskCache
from fedflock_common.models.fingerprint import reference_fingerprint
from fedflock_common.models.reuse.task_cache import TaskCache
from fedflock_server.jobs import splits
from fedflock_server.jobs.app_checks import AppChecks
from fedflock_server.jobs.app_model import AppModel, open_app, with_stated_rates
from fedflock_server.jobs.changed_code import changed_code_warning, changed_model_warning
from fedflock_server.jobs.data_checks import DataChecks
from fedflock_server.jobs.global_model import GlobalModel
from fedflock_server.jobs.model_inputs import with_integer_inputs, with_stem
from fedflock_server.jobs.model_version import ModelVersion
from fedflock_server.jobs.personal_layers import lineage_of
from fedflock_server.jobs.private_layout import FLEET, fleet_description
from fedflock_server.jobs.server_model import ServerData, ServerModel
from fedflock_server.jobs.starting_weights import StartingWeights, matching, read_weights
from fedflock_server.jobs.statistics_sums import Ask
from fedflock_server.jobs.store import Store
from fedflock_server.jobs.task_warnings import TaskWarnings
from fedflock_server.jobs.unit_checks import SERVER
from fedflock_server.rounds.task import TaskRun
from fedflock_server.workflow import Workflow

log = logging.getLogger("fedflock")

_LAYOUTS = TypeAdapter(dict[str, Layout])
_SPLITS = TypeAdapter(dict[str, Split])


@contextmanager
def _suggesting_shape(layout: Layout) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if layout.kind != "array" or len(layout.shape) != 2 or " samples " not in str(error):
            raise
        advice = f"If the samples are grey images, give the `dataset` `shape: {[1, *layout.shape]}`"
        raise InputError(f"{error}. {advice}") from error


class ModelBuilder:
    """Builds each task's global model, and keeps the layout and split that it was built for."""

    def __init__(
        self,
        workflow: Workflow,
        store: Store,
        tasks: Mapping[str, TaskRun],
        warnings: Mapping[str, TaskWarnings],
        cache: DiskCache,
        is_simulated: bool,
    ) -> None:
        self._workflow, self._store, self._tasks = workflow, store, tasks
        self._warnings, self._cache, self._is_simulated = warnings, cache, is_simulated
        self.models: dict[str, GlobalModel] = {}
        """A task on the users' own data has none until the fleet has agreed on its layout."""
        self.checks = {
            name: DataChecks(warnings[name], task.guards, task.privacy.enabled)
            for name, task in workflow.tasks.items()
        }
        self._sources: dict[str, dict[str, Source]] = {}
        self._awaiting_parent: set[str] = set()
        saved = store.get("layouts") if store.settings() else None
        self.layouts = _LAYOUTS.validate_json(saved or b"{}")
        store.put("layouts", _LAYOUTS.dump_json(self.layouts))
        # Release 0.1.0 stored a layout without a split.
        self._splits: dict[str, Split] = dict.fromkeys(self.layouts, "random")
        self._splits |= _SPLITS.validate_json((saved and store.get("splits")) or b"{}")

    def open_task(self, name: str, datasets: Mapping[str, Dataset]) -> None:
        """Read the server's data, and build the task's model unless it awaits a layout."""
        spec, folder = self._workflow.tasks[name], self._workflow.folder
        if spec.app:
            model, data = open_app(self._workflow, name)
            if isinstance(model, AppModel) and model.runner.has("optimizer"):
                task = self._tasks[name]
                task.spec = with_stated_rates(task.spec)
            self._build(name, data, model)
            self.checks[name].app = AppChecks(self._warnings[name], self.models[name].state)
            reference, resumed = absolute_reference(spec.app, folder), self.models[name].committed
            changed = changed_code_warning(self._store, name, reference, bool(resumed))
            self._warnings[name].set("stale_code", changed)
            return
        if isinstance(spec.dataset, str):
            dataset = datasets[spec.dataset]
            layout = builtin_layout(spec.dataset, dataset)
            scored = [dataset.validation, dataset.test]
            if spec.normalize:
                layout = spec.normalize.applied_to(layout, may_colour=True)
                scored = [with_layout(each, layout) for each in scored]
            validation, test = (None, None) if spec.devices_hold_out else scored
            self._build(name, ServerData(layout, validation, test, splits.BUILT_IN))
            return
        # The server's data needs no time or group.
        parts: tuple[Part, ...] = ("validation", "test")
        unsplit = (spec.own_data or spec.dataset).model_copy(update={"split": None})
        self._sources[name] = {
            part: open_source(reference, folder, unsplit, spec.regression, part)
            for part in parts
            if (reference := getattr(spec.dataset, part))
        }
        for source in self._sources[name].values():
            if findings := augmentation_finding(source):
                self.checks[name].note_findings(SERVER, findings)
        if scored_on := self._sources[name].get("validation"):
            self.checks[name].server_data = scored_on.describe()
        if name in self.layouts:
            self.checks[name].screen(self.layouts[name], {})
            self._build_own(name, self.layouts[name])
        elif spec.weights:
            read_weights(spec.weights, folder)  # a bad file is refused before devices gather

    def negotiate_layout(
        self,
        name: str,
        descriptions: Mapping[str, Description],
        has_older_devices: bool = False,
        ask: Ask = lambda _: {},
    ) -> Layout:
        """Fix a task's classes, columns, scaling and split, and build its model. Slow.

        `ask` reaches the devices of a private task, whose descriptions are only outlines.
        """
        spec, checks = self._workflow.tasks[name], self.checks[name]
        assert spec.own_data
        with naming_task(name):
            described = checks.server_data
            if spec.privacy.enabled:
                task = self._tasks[name]
                whole = described or fleet_description(
                    task, descriptions, ask, self._warnings[name]
                )
                descriptions = {FLEET: whole}
            if spec.normalize:
                spec.normalize.check(descriptions.values())
            layout = negotiate_layout(
                spec.own_data, spec.regression, descriptions, described, not has_older_devices
            )
            if spec.privacy.enabled and not described and any(c.categories for c in layout.columns):
                layout = layout.model_copy(update={"hashed_categories": True})
            folder = self._workflow.folder
            with _suggesting_shape(layout):
                layout = with_integer_inputs(name, spec, folder, layout, descriptions.values())
            layout = with_stem(name, spec, folder, layout, has_older_devices)
            if sound := checks.screen(layout, descriptions):
                layout = with_scaling_of(layout, spec.own_data, sound)
            checks.note_scaling(descriptions)
            layout = spec.normalize.applied_to(layout) if spec.normalize else layout
            spec.augment.check(layout.shape)
            self._splits[name] = splits.choose_split(spec, has_older_devices)
            self._build_own(name, layout)  # first: a layout that fails must not be kept
            if has_older_devices:
                self.models[name].fill_unset_buffers()
        self.layouts[name] = layout
        self._store.put("splits", _SPLITS.dump_json(self._splits))
        self._store.put("layouts", _LAYOUTS.dump_json(self.layouts))
        what = f"classes {', '.join(layout.classes)[:300]}" if layout.classes else "regression"
        log.info("%s: samples of size %s; %s", name, "x".join(map(str, layout.shape)), what)
        return layout

    def awaits_parent(self, name: str) -> bool:
        """If so, the next call of `model_version` is slow."""
        return name in self._awaiting_parent and bool(self._workflow.tasks[name].init_from)

    def model_version(self, name: str, version: int) -> ModelVersion:
        """A task with `init_from` takes its parent's weights when it is first asked for them."""
        model = self.models[name]
        if name in self._awaiting_parent and (parent := model.spec.init_from):
            self._awaiting_parent.remove(name)
            with naming_task(name):
                start = self.models[parent]
                model.start_from(StartingWeights(start.state, f"task {parent}", start.data.layout))
        return model.versions[version]

    def split(self, name: str) -> Split | None:
        """None if the task's devices hold nothing back."""
        return self._splits.get(name) if self._workflow.tasks[name].devices_hold_out else None

    def _build_own(self, name: str, layout: Layout) -> None:
        samples = {part: source.samples(layout) for part, source in self._sources[name].items()}
        spec = self._workflow.tasks[name]
        assert spec.own_data
        record = splits.split_record(spec.own_data, self.split(name))
        self._build(
            name, ServerData(layout, samples.get("validation"), samples.get("test"), record)
        )
        del self._sources[name]
        if not self.models[name].committed:
            text = splits.warm_start_warning(spec, self._workflow.folder, layout, record)
            self._warnings[name].set("trained_samples_scored", text)

    def _fingerprint_model(self, name: str, layout: Layout, resumed: bool) -> None:
        model = self._workflow.tasks[name].model
        reference = absolute_reference(model, self._workflow.folder)
        current = reference_fingerprint(reference, layout.shape, layout.outputs)
        self.checks[name].fingerprint = current
        changed = changed_model_warning(self._store, name, model, current, resumed)
        self._warnings[name].set("stale_code", changed)

    def _build(self, name: str, data: ServerData, own: ServerModel | None = None) -> None:
        workflow, task = self._workflow, self._tasks[name]
        checkpoint = self._store.checkpoint(name, task.progress.rounds, task.progress.best_round)
        if checkpoint and checkpoint.damage:
            self._warnings[name].set("damaged_checkpoint", checkpoint.damage)
        if data.layout and ":" in task.spec.model:
            self._fingerprint_model(name, data.layout, resumed=checkpoint is not None)
        model = GlobalModel(
            name,
            task.spec,
            data,
            seed=workflow.seed,
            folder=workflow.folder,
            checkpoint=checkpoint,
            model=own,
            lineage=lineage_of(self._store, name, task.spec, workflow.folder, data.layout),
        )
        if checkpoint and checkpoint.damage and model.frozen:
            self._store.restore_frozen(model.frozen)
        model.use_cache(TaskCache(self._cache, name, exact=self._is_simulated))
        model.log_fine_tuning()
        if saved := task.progress.buffer:
            task.progress.buffer = saved.only_from(model.versions)
        built = self.models | {name: model}
        for child in built.values():  # check now, before the parent has trained for days
            if (parent := child.spec.init_from) and parent in built:
                matching(child.state, built[parent].state, f"task {parent} (see init_from)")
        if model.flower:
            task.roster.fixed_work.tasks.add(name)
        task.model_bytes = len(model.versions[model.committed].trainable.data)
        if data.layout:
            task.health.describe_labels(data.layout.classes, data.layout.label_deviation)
        else:
            task.spec.check_classes(())
        if not checkpoint:
            self._awaiting_parent.add(name)
        self.models[name] = model
