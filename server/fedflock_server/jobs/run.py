"""A workflow opened on a folder: what the gRPC server and the simulator both drive."""

import json
import logging
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import TypeAdapter

from fedflock_common.data.datasets import Dataset, load
from fedflock_common.data.own_data import (
    Description,
    Layout,
    Source,
    agree,
    builtin_layout,
    open_source,
)
from fedflock_common.errors import FedflockError, InputError
from fedflock_common.tensors.weights import decode, encode
from fedflock_server.coordinator import Coordinator
from fedflock_server.jobs.global_model import GlobalModel, ServerData
from fedflock_server.jobs.resuming import differences
from fedflock_server.jobs.starting_weights import matching, read_weights
from fedflock_server.jobs.store import Store
from fedflock_server.scheduling import Policy, Problem
from fedflock_server.state.commands import Commit, Notice
from fedflock_server.state.records import Clock, Summary
from fedflock_server.web.document import write_report
from fedflock_server.web.observer import observe
from fedflock_server.web.snapshot import SNAPSHOT_KEY, FleetSnapshot
from fedflock_server.workflow import Workflow

if TYPE_CHECKING:
    from fedflock_server.rpc.transport import DeviceSession

log = logging.getLogger("fedflock")

Watcher = Callable[[Summary], None]
"""Called at the start of a run and after each commit, from any thread."""

_LAYOUTS = TypeAdapter(dict[str, Layout])


def open_store(workflow: Workflow, folder: Path, clock: Clock) -> Store:
    """Take the folder, unless its rounds were run with other settings."""
    store = Store(folder)
    settings = {**workflow.model_dump(mode="json"), "clock": clock}
    try:
        if changes := list(differences(store.settings() or settings, settings)):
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
def about(task: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{task}: {error}") from error


class Run:
    def __init__(
        self,
        workflow: Workflow,
        store: Store,
        datasets: Mapping[str, Dataset],
        clock: Clock,
        watcher: Watcher | None = None,
    ) -> None:
        self.workflow, self.store, self._watcher = workflow, store, watcher
        self.models: dict[str, GlobalModel] = {}
        """A task with the users' own data has none until the fleet has agreed on its layout."""
        self.coordinator = Coordinator(
            workflow,
            store.state(),
            model_bytes=dict.fromkeys(workflow.tasks, 0),
            clock=clock,
            # Devices may still hold orders from before a restart.
            first_order=secrets.randbits(62),
        )
        self.now: Callable[[], float] = lambda: self.coordinator.state.clock_s
        self.peers: Mapping[str, DeviceSession] = {}
        """Its driver sets these two, so that a scene shows more than the last commit."""
        self._sources: dict[str, dict[str, Source]] = {}
        self._heirs: set[str] = set()
        saved = store.get("layouts") if store.settings() else None
        self._layouts = _LAYOUTS.validate_json(saved or b"{}")
        store.put("layouts", _LAYOUTS.dump_json(self._layouts))
        for name in workflow.tasks:
            with about(name):
                self._open_task(name, datasets)
        summary = self.coordinator.summary()
        store.republish(summary)
        if rounds := sum(task.rounds for task in summary.tasks.values()):
            log.info("resuming %s, which holds %d rounds", store.folder, rounds)
        if watcher:
            watcher(summary)

    def agree(self, name: str, descriptions: Mapping[str, Description]) -> Layout:
        """Fix a task's classes, columns and scaling for good, and build its model. Slow."""
        spec, own = self.workflow.tasks[name], self._sources[name].get("validation")
        assert spec.own_data
        with about(name):
            described = own.describe() if own else None
            layout = agree(spec.own_data, spec.regression, descriptions, described)
            self._build_own(name, layout)  # first: a layout that fails must not be kept
        self._layouts[name] = layout
        self.store.put("layouts", _LAYOUTS.dump_json(self._layouts))
        what = f"classes {', '.join(layout.classes)[:300]}" if layout.classes else "regression"
        log.info("%s: samples of size %s; %s", name, "x".join(map(str, layout.shape)), what)
        return layout

    def model_to_send(self, name: str) -> GlobalModel:
        """A task's first order is also the moment when it takes over its parent's weights."""
        model = self.models[name]
        if name in self._heirs and (parent := model.spec.init_from):
            self._heirs.remove(name)
            with about(name):
                model.start_from(self.models[parent].state, f"task {parent}")
        return model

    def prepare_commit(self, commit: Commit) -> Callable[[], None]:
        """Note the round's model now. The slow part, which is returned, may run later."""
        model = self.models[commit.round.task].version.whole.data if commit.round else None

        def write() -> None:
            self.store.commit(commit, model)
            if self._watcher:
                self._watcher(commit.summary)

        return write

    def snapshot(self) -> FleetSnapshot:
        """From any thread."""
        classes = {name: model.data.layout.classes for name, model in self.models.copy().items()}
        return observe(self.workflow, self.coordinator, classes, self.peers, self.now())

    @contextmanager
    def reported(self) -> Iterator[None]:
        """Write `report.html` afterwards, however the run ends."""
        # A finished run that is opened again meets no device, and keeps the scene that it has.
        goes_on, stopped = self.coordinator.summary().status == "running", "It was interrupted"
        if goes_on and self.store.get(SNAPSHOT_KEY):
            self.store.put(SNAPSHOT_KEY, b"")
        try:
            yield
        except Exception as error:
            stopped = str(error) or repr(error)
            raise
        finally:
            try:
                if goes_on:
                    self._store_snapshot(stopped)
                write_report(self.store.folder)
            except FedflockError as error:  # it must not hide how the run ended
                log.warning("there is no report: %s", error)

    def _store_snapshot(self, stopped: str) -> None:
        last = self.snapshot()
        last.stopped, last.under_way = stopped, []
        for task in last.tasks.values():
            task.awaited = []
        self.store.put(SNAPSHOT_KEY, last.model_dump_json().encode())

    def stored_policy(self, problem: Problem) -> Policy | None:
        blob = self.store.get(_policy_key(problem)) if self.store.settings() else None
        return decode(blob) if blob else None

    def store_policy(self, problem: Problem, policy: Policy) -> None:
        self.store.put(_policy_key(problem), encode(policy))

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
        for child in built.values():  # now, rather than when the parent has trained for days
            if (parent := child.spec.init_from) and parent in built:
                matching(child.state, built[parent].state, f"task {parent} (see init_from)")
        task.model_bytes = len(model.version.part.data)
        if not checkpoint:
            self._heirs.add(name)
        self.models[name] = model


@contextmanager
def open_run(
    workflow: Workflow, out: Path, data: Path, watcher: Watcher | None = None
) -> Iterator[Run]:
    """For a server on the real clock."""
    with closing(open_store(workflow, out, "wall")) as store:
        run = Run(workflow, store, load_datasets(workflow, data), "wall", watcher)
        with run.reported():
            yield run


def announce(notice: Notice) -> None:
    log.log(logging.WARNING if notice.warning else logging.INFO, "%s", notice.text)


def _policy_key(problem: Problem) -> str:
    return f"policy for {problem.seconds.shape[1]} clusters"
