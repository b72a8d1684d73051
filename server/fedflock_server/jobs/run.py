"""Opening a workflow on an output folder, for a new run or a resumed one."""

import json
import logging
import secrets
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from fedflock_common.config.compute import cache_size_mb
from fedflock_common.config.user_code import absolute_reference
from fedflock_common.data.datasets import Dataset, Samples, load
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
from fedflock_common.data.own_data.holdout import augmentation_finding, unreadable_finding
from fedflock_common.data.own_data.spec import Split
from fedflock_common.data.transforms import with_layout
from fedflock_common.errors import InputError
from fedflock_common.io.disk_cache import CACHE_FOLDER, DiskCache
from fedflock_common.io.text import count
from fedflock_common.models.anomaly import THRESHOLD_KEY
from fedflock_common.models.fingerprint import reference_fingerprint
from fedflock_common.models.reuse.task_cache import TaskCache
from fedflock_common.privacy.roster import parse_roster, read_roster_file
from fedflock_common.tensors.weights import decode, encode
from fedflock_common.wire.orders import FULL_DEPTH, STABLE_SPLIT, STRIDED_STEM
from fedflock_common.wire.v1 import fleet_pb2 as pb
from fedflock_server.coordinator import Coordinator
from fedflock_server.jobs import splits
from fedflock_server.jobs.app_checks import AppChecks
from fedflock_server.jobs.app_model import AppModel, open_app, with_stated_rates
from fedflock_server.jobs.changed_code import changed_code_warning, changed_model_warning
from fedflock_server.jobs.data_checks import DataChecks
from fedflock_server.jobs.deployed_model import DeployedModel
from fedflock_server.jobs.global_model import GlobalModel
from fedflock_server.jobs.model_inputs import with_integer_inputs, with_stem
from fedflock_server.jobs.model_version import ModelVersion
from fedflock_server.jobs.noised_sums import privacy_account, stored_ledger
from fedflock_server.jobs.personal_layers import lineage_of
from fedflock_server.jobs.private_layout import FLEET, fleet_description
from fedflock_server.jobs.resuming import differences
from fedflock_server.jobs.server_model import ServerData, ServerModel
from fedflock_server.jobs.starting_weights import StartingWeights, matching, read_weights
from fedflock_server.jobs.statistics_sums import Ask
from fedflock_server.jobs.store import PreparedCommit, Store
from fedflock_server.jobs.task_message import write_task
from fedflock_server.jobs.task_warnings import TaskWarnings
from fedflock_server.jobs.unit_checks import SERVER
from fedflock_server.scheduling import Policy, SchedulingProblem
from fedflock_server.state.commands import Commit, Notice
from fedflock_server.state.comparison import DeployedFiles
from fedflock_server.state.events import DeployedLoaded, Joined, WarningEvent
from fedflock_server.state.records import ClockKind, Summary
from fedflock_server.workflow import Workflow
from fedflock_server.workflow.privacy_rules import selector_warning

log = logging.getLogger("fedflock")

Watcher = Callable[[Summary], None]
"""Called at the start of a run and after each commit, from any thread."""

_LAYOUTS = TypeAdapter(dict[str, Layout])
_SPLITS = TypeAdapter(dict[str, Split])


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


@contextmanager
def _suggesting_shape(layout: Layout) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if layout.kind != "array" or len(layout.shape) != 2 or " samples " not in str(error):
            raise
        advice = f"If the samples are grey images, give the `dataset` `shape: {[1, *layout.shape]}`"
        raise InputError(f"{error}. {advice}") from error


class Run:
    """A workflow opened on its output folder: its coordinator, its store and its models."""

    def __init__(
        self,
        workflow: Workflow,
        store: Store,
        datasets: Mapping[str, Dataset],
        clock: ClockKind,
        watcher: Watcher | None = None,
        deployed: Mapping[str, DeployedFiles] | None = None,
    ) -> None:
        self.deployed = {name: DeployedModel(files) for name, files in (deployed or {}).items()}
        self.workflow, self.store, self._watcher = workflow, store, watcher
        self.cache = DiskCache(store.state_folder / CACHE_FOLDER, int(cache_size_mb() * 1e6))
        self._is_simulated = clock == "virtual"
        self.models: dict[str, GlobalModel] = {}
        """A task on the users' own data has none until the fleet has agreed on its layout."""
        self.pending_warnings: deque[WarningEvent] = deque()
        """Any thread may append. The runtime gives them to the coordinator with the next event."""
        self.coordinator = Coordinator(
            workflow,
            store.state(),
            model_bytes=dict.fromkeys(workflow.tasks, 0),
            clock=clock,
            # Devices may still hold orders from before a restart. The top bit gives every id the
            # same size on the wire, so that a simulation's times do not depend on the draw.
            first_order=1 << 61 | secrets.randbits(61),
            deployed_versions={name: each.files.version for name, each in self.deployed.items()},
        )
        known = self.coordinator.state.warnings.values()
        self._warnings = {
            name: TaskWarnings(name, known, self.pending_warnings) for name in workflow.tasks
        }
        self.checks = {
            name: DataChecks(self._warnings[name], task.guards, task.privacy.enabled)
            for name, task in workflow.tasks.items()
        }
        self._sources: dict[str, dict[str, Source]] = {}
        self._awaiting_parent: set[str] = set()
        self._rosters: dict[str, bytes] = {}
        saved = store.get("layouts") if store.settings() else None
        self._layouts = _LAYOUTS.validate_json(saved or b"{}")
        store.put("layouts", _LAYOUTS.dump_json(self._layouts))
        # Release 0.1.0 stored a layout without a split.
        self._splits: dict[str, Split] = dict.fromkeys(self._layouts, "random")
        self._splits |= _SPLITS.validate_json((saved and store.get("splits")) or b"{}")
        self._privacy_accounts: dict[str, str] = {}
        for name, task in self.coordinator.tasks.items():
            if task.privacy:
                self._privacy_accounts[name] = privacy_account(store, name, task.spec.privacy)
                task.privacy.resume(stored_ledger(store, name, task.spec.privacy))
            with naming_task(name):
                self._open_task(name, datasets)
            self._warn_if_finished(name)
        summary = self.coordinator.summary()
        store.republish(summary)
        if rounds := sum(task.rounds for task in summary.tasks.values()):
            log.info("resuming %s, which holds %d rounds", store.folder, rounds)
        if watcher:
            watcher(summary)

    @property
    def unfinished(self) -> bool:
        return not all(task.ended for task in self.coordinator.state.tasks.values())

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
        spec, checks = self.workflow.tasks[name], self.checks[name]
        assert spec.own_data
        with naming_task(name):
            described = checks.server_data
            if spec.privacy.enabled:
                task = self.coordinator.tasks[name]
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
            folder = self.workflow.folder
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
        self._layouts[name] = layout
        self.store.put("splits", _SPLITS.dump_json(self._splits))
        self.store.put("layouts", _LAYOUTS.dump_json(self._layouts))
        what = f"classes {', '.join(layout.classes)[:300]}" if layout.classes else "regression"
        log.info("%s: samples of size %s; %s", name, "x".join(map(str, layout.shape)), what)
        return layout

    def task_message(self, name: str) -> pb.Task:
        """All that a device needs to know in order to build its shard for the task."""
        spec, model = self.workflow.tasks[name], self.models.get(name)
        message = write_task(name, spec, model, self._split(name))
        message.privacy_account = self._privacy_accounts.get(name, "")
        message.roster = self._rosters.get(name, b"")
        return message

    def share_message(self, number: int) -> pb.Share:
        """Which part of a dataset that the whole fleet shares goes to this device, from 0."""
        fleet = self.workflow.fleet
        return pb.Share(
            seed=self.workflow.seed,
            partition=fleet.partition.kind,
            alpha=fleet.partition.alpha,
            parts=fleet.devices,
            part=number % fleet.devices,
        )

    def admit(self, joined: Joined) -> Joined:
        """Return the event without the tasks for which the device is refused."""
        id, known = joined.device, self.coordinator.state.devices.get(joined.device)
        for name, shard in joined.shards.items():
            spec, warnings = self.workflow.tasks[name].own_data, self._warnings[name]
            if spec and (split := self._split(name)):
                is_older = STABLE_SPLIT not in joined.features and not spec.split
                text = splits.older_device_warning(id, split) if is_older else None
                warnings.set("older_device", text, id)
                before = known.shards.get(name, shard) if known else shard
                if split == "random" and before.samples != shard.samples:
                    warnings.set("trained_samples_scored", splits.changed_data_warning(id), id)
        shards = {n: shard for n, shard in joined.shards.items() if self._admits(n, joined)}
        return replace(joined, shards=shards)

    def _admits(self, name: str, joined: Joined) -> bool:
        id, layout = joined.device, self._layouts.get(name)
        if layout and layout.strided_stem and STRIDED_STEM not in joined.features:
            text = f"{id} gets no work: it lacks resnet18's stem for large images. Upgrade it"
            self._warnings[name].set("older_model", text, id)
            return False
        self._warnings[name].set("older_model", None, id)
        checks = self.checks[name]
        return checks.check_depth(id, FULL_DEPTH in joined.features) and checks.admits(id)

    def awaits_parent(self, name: str) -> bool:
        """If so, the next call of `model_version` is slow."""
        return name in self._awaiting_parent and bool(self.workflow.tasks[name].init_from)

    def model_version(self, name: str, version: int) -> ModelVersion:
        """A task with `init_from` takes its parent's weights when it is first asked for them."""
        model = self.models[name]
        if name in self._awaiting_parent and (parent := model.spec.init_from):
            self._awaiting_parent.remove(name)
            with naming_task(name):
                start = self.models[parent]
                model.start_from(StartingWeights(start.state, f"task {parent}", start.data.layout))
        return model.versions[version]

    def load_deployed(self, name: str) -> DeployedLoaded:
        code_folder = self.store.folder.absolute() / "deployed-code" / name
        return self.deployed[name].load(name, self.models[name], code_folder, self.workflow.folder)

    def prepare_commit(self, commit: Commit) -> PreparedCommit:
        """The result is for `write_commits`, which is slow and may run later on another thread."""
        record = commit.round
        earlier = commit.earlier_versions
        checkpoint = self.models[record.task].commit(record.round, earlier) if record else None
        if checkpoint and record and record.threshold is not None:
            checkpoint = replace(checkpoint, metadata={THRESHOLD_KEY: repr(record.threshold)})
        if record and isinstance(validation := self.models[record.task].data.validation, Samples):
            lost = next(iter(unreadable_finding(validation).values()), None)
            self._warnings[record.task].set("unreadable_samples", lost and f"the server {lost}")
        return commit, checkpoint

    def write_commits(self, group: Sequence[PreparedCommit]) -> None:
        """Write them in one transaction."""
        self.store.commit(*group[-1], *group[:-1])
        if self._watcher:
            for commit, _ in group:
                self._watcher(commit.summary)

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
        if spec.privacy.enabled:
            self._warnings[name].set("selector_needs_more", selector_warning(spec.selector.name))
        if spec.privacy.roster:
            roster = read_roster_file(folder / Path(spec.privacy.roster).expanduser())
            self.coordinator.tasks[name].masking.roster = parse_roster(roster).devices
            self._rosters[name] = roster
        if spec.app:
            model, data = open_app(self.workflow, name)
            if isinstance(model, AppModel) and model.runner.has("optimizer"):
                task = self.coordinator.tasks[name]
                task.spec = with_stated_rates(task.spec)
            self._build(name, data, model)
            self.checks[name].app = AppChecks(self._warnings[name], self.models[name].state)
            reference, resumed = absolute_reference(spec.app, folder), self.models[name].committed
            changed = changed_code_warning(self.store, name, reference, bool(resumed))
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
        if name in self._layouts:
            self.checks[name].screen(self._layouts[name], {})
            self._build_own(name, self._layouts[name])
        elif spec.weights:
            read_weights(spec.weights, folder)  # a bad file is refused before devices gather

    def _build_own(self, name: str, layout: Layout) -> None:
        samples = {part: source.samples(layout) for part, source in self._sources[name].items()}
        spec = self.workflow.tasks[name]
        assert spec.own_data
        record = splits.split_record(spec.own_data, self._split(name))
        self._build(
            name, ServerData(layout, samples.get("validation"), samples.get("test"), record)
        )
        del self._sources[name]
        if not self.models[name].committed:
            text = splits.warm_start_warning(spec, self.workflow.folder, layout, record)
            self._warnings[name].set("trained_samples_scored", text)

    def _split(self, name: str) -> Split | None:
        """None if the task's devices hold nothing back."""
        return self._splits.get(name) if self.workflow.tasks[name].devices_hold_out else None

    def _fingerprint_model(self, name: str, layout: Layout, resumed: bool) -> None:
        model = self.workflow.tasks[name].model
        reference = absolute_reference(model, self.workflow.folder)
        current = reference_fingerprint(reference, layout.shape, layout.outputs)
        self.checks[name].fingerprint = current
        changed = changed_model_warning(self.store, name, model, current, resumed)
        self._warnings[name].set("stale_code", changed)

    def _warn_if_finished(self, name: str) -> None:
        warnings, task = self._warnings[name], self.coordinator.tasks[name]
        if self.unfinished or not task.progress.rounds:
            warnings.set("nothing_to_train", None)
            return
        model = self.store.folder / "models" / f"{name}.safetensors"
        reached = task.spec.has_target and task.progress.status == "completed"
        text = (
            f"nothing is left to train: {self.store.folder} holds this task's finished run of "
            f"{count(task.progress.rounds, 'round')}, and data that was added since is not used. "
            f"To train on it, choose another --out and give the task `weights: {model}`, or "
            f"continue here with {'a harder target' if reached else 'a higher max_rounds'}"
        )
        if warnings.has("nothing_to_train"):  # the coordinator logs only a warning that is new
            log.warning("%s: %s", name, text)
        warnings.set("nothing_to_train", text)

    def _build(self, name: str, data: ServerData, own: ServerModel | None = None) -> None:
        workflow, task = self.workflow, self.coordinator.tasks[name]
        checkpoint = self.store.checkpoint(name, task.progress.rounds, task.progress.best_round)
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
            lineage=lineage_of(self.store, name, task.spec, workflow.folder, data.layout),
        )
        if checkpoint and checkpoint.damage and model.frozen:
            self.store.restore_frozen(model.frozen)
        model.use_cache(TaskCache(self.cache, name, exact=self._is_simulated))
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


@contextmanager
def open_run(
    workflow: Workflow,
    out: Path,
    data: Path,
    watcher: Watcher | None = None,
    deployed: Mapping[str, DeployedFiles] | None = None,
) -> Iterator[Run]:
    """For a server on the real clock."""
    with closing(open_store(workflow, out, "wall")) as store:
        yield Run(workflow, store, load_datasets(workflow, data), "wall", watcher, deployed)


def log_notice(notice: Notice) -> None:
    log.log(logging.WARNING if notice.warning else logging.INFO, "%s", notice.text)
