"""A workflow opened on its output folder: what the run tells devices, and what it commits."""

import json
import logging
import secrets
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from fedflock_common.config.compute import cache_size_mb
from fedflock_common.data.datasets import Dataset, Samples, load
from fedflock_common.data.own_data.holdout import unreadable_finding
from fedflock_common.errors import InputError, naming_task
from fedflock_common.io.disk_cache import CACHE_FOLDER, DiskCache
from fedflock_common.io.text import count
from fedflock_common.models.anomaly import THRESHOLD_KEY
from fedflock_common.privacy.roster import parse_roster, read_roster_file
from fedflock_common.tensors.weights import decode, encode
from fedflock_common.wire.orders import FULL_DEPTH, STABLE_SPLIT, STRIDED_STEM
from fedflock_common.wire.v1 import fleet_pb2 as pb
from fedflock_server.coordinator import Coordinator
from fedflock_server.jobs import splits
from fedflock_server.jobs.deployed_model import DeployedModel
from fedflock_server.jobs.model_builder import ModelBuilder
from fedflock_server.jobs.noised_sums import privacy_account, stored_ledger
from fedflock_server.jobs.resuming import differences
from fedflock_server.jobs.store import PreparedCommit, Store
from fedflock_server.jobs.task_message import write_task
from fedflock_server.jobs.task_warnings import TaskWarnings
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
        self.builder = ModelBuilder(
            workflow, store, self.coordinator.tasks, self._warnings, self.cache, clock == "virtual"
        )
        self.models, self.checks = self.builder.models, self.builder.checks
        self._rosters: dict[str, bytes] = {}
        self._privacy_accounts: dict[str, str] = {}
        for name in self.coordinator.tasks:
            self._resume_privacy_account(name)
            with naming_task(name):
                self._open_privacy(name)
                self.builder.open_task(name, datasets)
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

    def task_message(self, name: str) -> pb.Task:
        """All that a device needs to know in order to build its shard for the task."""
        spec, model = self.workflow.tasks[name], self.models.get(name)
        message = write_task(name, spec, model, self.builder.split(name))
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
            if spec and (split := self.builder.split(name)):
                is_older = STABLE_SPLIT not in joined.features and not spec.split
                text = splits.older_device_warning(id, split) if is_older else None
                warnings.set("older_device", text, id)
                before = known.shards.get(name, shard) if known else shard
                if split == "random" and before.samples != shard.samples:
                    warnings.set("trained_samples_scored", splits.changed_data_warning(id), id)
        shards = {n: shard for n, shard in joined.shards.items() if self._admits(n, joined)}
        return replace(joined, shards=shards)

    def _admits(self, name: str, joined: Joined) -> bool:
        id, layout = joined.device, self.builder.layouts.get(name)
        if layout and layout.strided_stem and STRIDED_STEM not in joined.features:
            text = f"{id} gets no work: it lacks resnet18's stem for large images. Upgrade it"
            self._warnings[name].set("older_model", text, id)
            return False
        self._warnings[name].set("older_model", None, id)
        checks = self.checks[name]
        return checks.check_depth(id, FULL_DEPTH in joined.features) and checks.admits(id)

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

    def _resume_privacy_account(self, name: str) -> None:
        task = self.coordinator.tasks[name]
        if task.privacy:
            self._privacy_accounts[name] = privacy_account(self.store, name, task.spec.privacy)
            task.privacy.resume(stored_ledger(self.store, name, task.spec.privacy))

    def _open_privacy(self, name: str) -> None:
        spec, folder = self.workflow.tasks[name], self.workflow.folder
        if spec.privacy.enabled:
            self._warnings[name].set("selector_needs_more", selector_warning(spec.selector.name))
        if spec.privacy.roster:
            roster = read_roster_file(folder / Path(spec.privacy.roster).expanduser())
            self.coordinator.tasks[name].masking.roster = parse_roster(roster).devices
            self._rosters[name] = roster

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
