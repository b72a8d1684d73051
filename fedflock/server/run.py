"""A workflow opened on a folder: what the gRPC server and the simulator both drive."""

import json
import logging
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path

from fedflock.common.datasets import Dataset, load
from fedflock.common.errors import InputError
from fedflock.common.tensors import decode, encode
from fedflock.server.coordinator import Coordinator
from fedflock.server.coordinator.commands import Commit, Notice
from fedflock.server.global_model import GlobalModel
from fedflock.server.records import Clock, Summary
from fedflock.server.resuming import differences
from fedflock.server.scheduling import Policy, Problem
from fedflock.server.store import Store
from fedflock.server.workflow import Workflow

log = logging.getLogger("fedflock")

Watcher = Callable[[Summary], None]
"""Called at the start of a run and after each commit, from any thread."""


def open_store(workflow: Workflow, folder: Path, clock: Clock) -> Store:
    """Take the folder, unless its rounds were run with other settings."""
    store = Store(folder)
    settings = {**workflow.model_dump(mode="json"), "clock": clock}
    try:
        if changes := list(differences(store.settings() or settings, settings)):
            raise InputError(
                f"{folder} holds a run of a different workflow: {'; '.join(changes[:5])}. "
                "Choose another --out; only max_rounds and target_accuracy may be raised"
            )
        store.put("settings", json.dumps(settings).encode())
    except BaseException:
        store.close()
        raise
    return store


def load_datasets(workflow: Workflow, folder: Path) -> dict[str, Dataset]:
    names = dict.fromkeys(task.dataset for task in workflow.tasks.values())
    return {name: load(name, folder, workflow.seed) for name in names}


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
        state = store.state()
        self.models = {}
        for name, spec in workflow.tasks.items():
            rounds = state.tasks[name].rounds if name in state.tasks else 0
            checkpoint = store.checkpoint(name, rounds)
            data = datasets[spec.dataset]
            self.models[name] = GlobalModel(name, spec, workflow.seed, data, checkpoint)
        self.coordinator = Coordinator(
            workflow,
            state,
            model_bytes={name: len(model.blob) for name, model in self.models.items()},
            clock=clock,
            # Devices may still hold orders from before a restart.
            first_order=secrets.randbits(62),
        )
        summary = self.coordinator.summary()
        store.republish(summary)
        if rounds := sum(task.rounds for task in summary.tasks.values()):
            log.info("resuming %s, which holds %d rounds", store.folder, rounds)
        if watcher:
            watcher(summary)

    def prepare_commit(self, commit: Commit) -> Callable[[], None]:
        """Note the round's model now. The slow part, which is returned, may run later."""
        model = self.models[commit.round.task].blob if commit.round else None

        def write() -> None:
            self.store.commit(commit, model)
            if self._watcher:
                self._watcher(commit.summary)

        return write

    def stored_policy(self, problem: Problem) -> Policy | None:
        blob = self.store.get(_policy_key(problem)) if self.store.settings() else None
        return decode(blob) if blob else None

    def store_policy(self, problem: Problem, policy: Policy) -> None:
        self.store.put(_policy_key(problem), encode(policy))


def announce(notice: Notice) -> None:
    log.log(logging.WARNING if notice.warning else logging.INFO, "%s", notice.text)


def _policy_key(problem: Problem) -> str:
    return f"policy for {problem.seconds.shape[1]} clusters"
