"""Opening a workflow on an output folder, for a new run or a resumed one."""

import json
import logging
import secrets
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from pydantic import TypeAdapter

from fedflock_common.data.datasets import Dataset, load
from fedflock_common.data.own_data import (
    Description,
    Layout,
    Source,
    builtin_layout,
    negotiate_layout,
    open_source,
)
from fedflock_common.data.own_data.wire import write_layout, write_rules
from fedflock_common.errors import InputError
from fedflock_common.tensors.weights import decode, encode
from fedflock_common.wire.messages import write_training
from fedflock_common.wire.v1 import fleet_pb2 as pb
from fedflock_server.coordinator import Coordinator
from fedflock_server.jobs.global_model import GlobalModel, ServerData
from fedflock_server.jobs.model_version import ModelVersion
from fedflock_server.jobs.resuming import differences
from fedflock_server.jobs.starting_weights import StartingWeights, matching, read_weights
from fedflock_server.jobs.store import Store
from fedflock_server.scheduling import Policy, SchedulingProblem
from fedflock_server.state.commands import Commit, Notice
from fedflock_server.state.events import WarningEvent
from fedflock_server.state.records import ClockKind, Summary
from fedflock_server.workflow import Workflow

log = logging.getLogger("fedflock")

Watcher = Callable[[Summary], None]
"""Called at the start of a run and after each commit, from any thread."""

_LAYOUTS = TypeAdapter(dict[str, Layout])


def open_store(workflow: Workflow, folder: Path, clock: ClockKind) -> Store:
    """Lock and open the folder, unless its rounds were run with other settings."""
    store = Store(folder)
    settings = {**workflow.model_dump(mode="json"), "clock": clock}
    explicit = workflow.model_dump(mode="json", exclude_defaults=True)
    try:
        if changes := list(differences(store.settings() or settings, settings, explicit)):
            raise InputError(
                f"{folder} holds a run of a different workflow: {'; '.join(changes[:5])}. "
                "Choose another --out; only max_rounds and a target may be raised"
            )
        store.put("settings", json.dumps(settings).encode())
    except BaseException:
        store.close()
        raise
    return store


def load_datasets(workflow: Workflow, folder: Path) -> dict[str, Dataset]:
    return {name: load(name, folder, workflow.seed) for name in workflow.datasets}


@contextmanager
def naming_task(task: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{task}: {error}") from error


class Run:
    """A workflow opened on its output folder: its coordinator, its store and its models."""

    def __init__(
        self,
        workflow: Workflow,
        store: Store,
        datasets: Mapping[str, Dataset],
        clock: ClockKind,
        watcher: Watcher | None = None,
    ) -> None:
        self.workflow, self.store, self._watcher = workflow, store, watcher
        self.models: dict[str, GlobalModel] = {}
        """A task on the users' own data has none until the fleet has agreed on its layout."""
        self.pending_warnings: deque[WarningEvent] = deque()
        """Any thread may append. The runtime gives them to the coordinator with the next event."""
        self.coordinator = Coordinator(
            workflow,
            store.state(),
            model_bytes=dict.fromkeys(workflow.tasks, 0),
            clock=clock,
            # Devices may still hold orders from before a restart.
            first_order=secrets.randbits(62),
        )
        self._sources: dict[str, dict[str, Source]] = {}
        self._awaiting_parent: set[str] = set()
        saved = store.get("layouts") if store.settings() else None
        self._layouts = _LAYOUTS.validate_json(saved or b"{}")
        store.put("layouts", _LAYOUTS.dump_json(self._layouts))
        for name in workflow.tasks:
            with naming_task(name):
                self._open_task(name, datasets)
        summary = self.coordinator.summary()
        store.republish(summary)
        if rounds := sum(task.rounds for task in summary.tasks.values()):
            log.info("resuming %s, which holds %d rounds", store.folder, rounds)
        if watcher:
            watcher(summary)

    @property
    def unfinished(self) -> bool:
        return not all(task.ended for task in self.coordinator.state.tasks.values())

    def negotiate_layout(self, name: str, descriptions: Mapping[str, Description]) -> Layout:
        """Fix a task's classes, columns and scaling for the run, and build its model. Slow."""
        spec, own = self.workflow.tasks[name], self._sources[name].get("validation")
        assert spec.own_data
        with naming_task(name):
            described = own.describe() if own else None
            layout = negotiate_layout(spec.own_data, spec.regression, descriptions, described)
            self._build_own(name, layout)  # first: a layout that fails must not be kept
        self._layouts[name] = layout
        self.store.put("layouts", _LAYOUTS.dump_json(self._layouts))
        what = f"classes {', '.join(layout.classes)[:300]}" if layout.classes else "regression"
        log.info("%s: samples of size %s; %s", name, "x".join(map(str, layout.shape)), what)
        return layout

    def task_message(self, name: str) -> pb.Task:
        """All that a device needs to know in order to build its shard for the task."""
        spec, model = self.workflow.tasks[name], self.models.get(name)
        training = map(write_training, spec.training)
        message = pb.Task(
            name=name, model=spec.model, training=training, loss=spec.loss, freeze=spec.freeze
        )
        if isinstance(spec.dataset, str):
            message.dataset = spec.dataset
            return message
        message.rules.CopyFrom(write_rules(spec.dataset))
        message.hold_back = not spec.dataset.validation
        if model:
            message.layout.CopyFrom(write_layout(model.data.layout))
        return message

    def model_version(self, name: str, version: int) -> ModelVersion:
        """A task with `init_from` takes its parent's weights when it is first asked for them."""
        model = self.models[name]
        if name in self._awaiting_parent and (parent := model.spec.init_from):
            self._awaiting_parent.remove(name)
            with naming_task(name):
                model.start_from(StartingWeights(self.models[parent].state, f"task {parent}"))
        return model.versions[version]

    def prepare_commit(self, commit: Commit) -> Callable[[], None]:
        """Returns the slow part, the writing, which may run later on another thread."""
        record = commit.round
        checkpoint = self.models[record.task].commit(record.round) if record else None

        def write() -> None:
            self.store.commit(commit, checkpoint)
            if self._watcher:
                self._watcher(commit.summary)

        return write

    def load_or_train_policy(
        self, problem: SchedulingProblem, train: Callable[[SchedulingProblem, int], Policy]
    ) -> Policy:
        key = f"policy for {problem.seconds.shape[1]} clusters"
        if self.store.settings() and (stored := self.store.get(key)):
            return decode(stored)
        self.store.put(key, encode(policy := train(problem, self.workflow.seed)))
        return policy

    def _open_task(self, name: str, datasets: Mapping[str, Dataset]) -> None:
        spec, folder = self.workflow.tasks[name], self.workflow.folder
        if isinstance(spec.dataset, str):
            dataset = datasets[spec.dataset]
            layout = builtin_layout(spec.dataset, dataset)
            self._build(name, ServerData(layout, dataset.validation, dataset.test))
            return
        self._sources[name] = {
            part: open_source(reference, folder, spec.dataset, spec.regression)
            for part in ("validation", "test")
            if (reference := getattr(spec.dataset, part))
        }
        if name in self._layouts:
            self._build_own(name, self._layouts[name])
        elif spec.weights:
            read_weights(spec.weights, folder)  # a bad file is refused before devices gather

    def _build_own(self, name: str, layout: Layout) -> None:
        samples = {part: source.samples(layout) for part, source in self._sources[name].items()}
        self._build(name, ServerData(layout, **samples))
        del self._sources[name]

    def _build(self, name: str, data: ServerData) -> None:
        workflow, task = self.workflow, self.coordinator.tasks[name]
        checkpoint = self.store.checkpoint(name, task.progress.rounds)
        model = GlobalModel(
            name, task.spec, data, seed=workflow.seed, folder=workflow.folder, checkpoint=checkpoint
        )
        built = self.models | {name: model}
        for child in built.values():  # check now, before the parent has trained for days
            if (parent := child.spec.init_from) and parent in built:
                matching(child.state, built[parent].state, f"task {parent} (see init_from)")
        task.model_bytes = len(model.versions[model.committed].trainable.data)
        task.health.describe_labels(data.layout.classes, data.layout.label_deviation)
        if not checkpoint:
            self._awaiting_parent.add(name)
        self.models[name] = model


@contextmanager
def open_run(
    workflow: Workflow, out: Path, data: Path, watcher: Watcher | None = None
) -> Iterator[Run]:
    """For a server on the real clock."""
    with closing(open_store(workflow, out, "wall")) as store:
        yield Run(workflow, store, load_datasets(workflow, data), "wall", watcher)


def log_notice(notice: Notice) -> None:
    log.log(logging.WARNING if notice.warning else logging.INFO, "%s", notice.text)
