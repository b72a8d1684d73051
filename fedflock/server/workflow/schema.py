"""Every key of a workflow file, with its default and its bounds."""

import re
from collections import Counter
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from fedflock.common.datasets import DATASETS
from fedflock.common.datasets.partition import Partition
from fedflock.common.links import Link
from fedflock.common.model_names import MODELS, check_fit
from fedflock.common.settings import Settings, refusal, unknown
from fedflock.common.training import Training
from fedflock.server.workflow.selector import SelectorKey

MAX_DEVICES = 10_000
MAX_TASKS = 64
MAX_WAIT_S = 1_000_000
DEFAULT_SELECTOR = "fedmix"

T = TypeVar("T")


def _as_list(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def _any_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _as_fraction(value: Any) -> Any:
    if isinstance(value, str) and (percent := re.fullmatch(r"(\d+(?:\.\d+)?)\s*%", value)):
        return float(f"{percent[1]}e-2")  # 82.1 / 100 is not the float 0.821
    if isinstance(value, int | float) and 1 < value <= 100:
        raise ValueError(f"write it as a fraction or a percentage: {value / 100:g} or {value:g}%")
    return value


def _or_empty(value: Any) -> Any:
    """A section whose keys are all commented out."""
    return {} if value is None else value


def _check_task_name(name: str) -> str:
    # It becomes the name of a file.
    if not name.isprintable() or name.startswith(".") or "/" in name or "\\" in name:
        raise ValueError("a task's name is printable, has no slash and starts with no dot")
    if not 0 < len(name.encode()) <= 100:
        raise ValueError("a task's name has 1 to 100 bytes")
    return name


OneOrMore = Annotated[list[T], BeforeValidator(_as_list)]
AnyCase = Annotated[T, BeforeValidator(_any_case)]
Fraction = Annotated[T, BeforeValidator(_as_fraction)]
Section = Annotated[T, BeforeValidator(_or_empty)]
TaskName = Annotated[str, Field(coerce_numbers_to_str=True), AfterValidator(_check_task_name)]


class Task(Settings):
    dataset: AnyCase[str]
    """A built-in dataset."""
    model: AnyCase[str]
    """A built-in model."""
    after: OneOrMore[TaskName] = Field(default_factory=list)
    """Tasks that must complete first."""
    selector: SelectorKey = Field(DEFAULT_SELECTOR, validate_default=True)
    """Who trains in each round."""
    devices_per_round: int = Field(10, ge=1, le=MAX_DEVICES)
    target_accuracy: Fraction[float | None] = Field(None, gt=0, le=1)
    """On validation data. Without it the task runs `max_rounds`."""
    max_rounds: int = Field(100, ge=1, le=100_000)
    test_rounds: int = Field(1, ge=1)
    """How many rounds, counting back from `max_rounds`, are also scored on test data."""
    training: Section[OneOrMore[Training]] = Field([Training()], min_length=1, max_length=16)
    """Given several, each device draws one of them in each round."""
    report_window_s: float | None = Field(None, gt=0, le=MAX_WAIT_S)
    """How long probed devices have to answer. By default it follows their measurements."""
    deadline_s: float | None = Field(None, gt=0, le=MAX_WAIT_S)
    """How long chosen devices have. By default each has its own, from its measurements."""
    quorum: Fraction[float] = Field(0.5, gt=0, le=1)
    """The share of the chosen whose updates a round needs."""
    max_samples: int = Field(1_000_000, ge=1, le=10**9)
    """A device that claims more samples is weighed as if it had this many."""
    clip_norm: float | None = Field(None, gt=0)
    """An update that moves the model farther than this (L2) is scaled down to it."""

    @field_validator("dataset")
    @classmethod
    def _known_dataset(cls, name: str) -> str:
        if name not in DATASETS:
            raise ValueError(unknown("dataset", name, DATASETS))
        return name

    @field_validator("model")
    @classmethod
    def _known_model(cls, name: str) -> str:
        if name not in MODELS:
            raise ValueError(unknown("model", name, MODELS))
        return name

    @model_validator(mode="after")
    def _model_fits_data(self) -> "Task":
        try:
            check_fit(self.model, DATASETS[self.dataset].shape)
        except ValueError as error:
            raise refusal(str(error), "model") from None
        return self


class Fleet(Settings):
    """The emulated fleet. A real device uses only its share of a built-in dataset."""

    devices: int = Field(4, ge=1, le=MAX_DEVICES)
    partition: Partition = Partition(kind="iid", alpha=None)
    samples_per_second: OneOrMore[Annotated[float, Field(ge=0.01)]] = Field(default_factory=list)
    """Dealt to the devices in turn. A device never trains faster than this."""
    links: OneOrMore[Link] = Field(default_factory=list)
    """Dealt to the devices in turn."""

    @cached_property
    def ids(self) -> list[str]:
        """Padded, so that they sort as they count."""
        return [f"device-{n + 1:0{len(str(self.devices))}}" for n in range(self.devices)]

    def speed(self, index: int) -> float | None:
        speeds = self.samples_per_second
        return speeds[index % len(speeds)] if speeds else None

    def link(self, index: int) -> Link | None:
        return self.links[index % len(self.links)] if self.links else None


class Dropout(Settings):
    """Each device comes and goes on its own, with exponentially distributed spells."""

    present_s: float = Field(ge=1)
    absent_s: float = Field(ge=0.01)


class Simulation(Settings):
    """How `simulate` turns work into time."""

    compute: AnyCase[Literal["fleet", "paper"]] = "fleet"
    """`fleet.samples_per_second`, or A-CoDa's cycles a bit on clocks of 1.2 to 2.5 GHz."""
    accounting: AnyCase[Literal["full", "paper"]] = "full"
    """A-CoDa charges 5e7 bits an upload, and nothing for downloads, probes or the server."""
    step_overhead: float = Field(0, ge=0)
    """What each SGD step costs beyond its samples, in samples. It makes small batches slower."""
    server_samples_per_second: float = Field(50_000, ge=1)
    """How fast the server scores a model."""
    dropout: Dropout | None = None


class Workflow(Settings):
    tasks: dict[TaskName, Task] = Field(min_length=1, max_length=MAX_TASKS)
    seed: int = Field(0, ge=0, lt=2**63)
    scheduler: AnyCase[Literal["ppo", "heft"]] = "ppo"
    layers: bool = False
    """Start a task only when every task of the earlier layers has ended (A-CoDa, Eq. 52)."""
    clusters: int | None = Field(None, ge=1, le=64)
    """By default, as many as the widest layer has tasks."""
    clustering: AnyCase[Literal["similar", "representative"]] = "similar"
    min_devices: int = Field(1, ge=1, le=MAX_DEVICES)
    join_wait_s: float = Field(20, ge=0, le=MAX_WAIT_S)
    """Training starts when `fleet.devices` have joined, or `min_devices` and none for this long."""
    fleet: Section[Fleet] = Fleet()
    simulation: Section[Simulation] = Simulation()

    @field_validator("tasks")
    @classmethod
    def _tasks_form_a_dag(cls, tasks: dict[str, Task]) -> dict[str, Task]:
        """Returns them with parents before children."""
        for name, task in tasks.items():
            if missing := [parent for parent in task.after if parent not in tasks]:
                raise refusal(unknown("task", missing[0], tasks), name, "after")
        name, uses = Counter(name.casefold() for name in tasks).most_common(1)[0]
        if uses > 1:
            raise ValueError(f"two tasks are named {name!r} but for letter case")
        sorter = TopologicalSorter({name: task.after for name, task in tasks.items()})
        try:
            return {name: tasks[name] for name in sorter.static_order()}
        except CycleError as error:
            cycle = error.args[1]
            message = f"these tasks wait for each other: {' -> '.join(cycle)}"
            raise refusal(message, cycle[0], "after") from None

    @model_validator(mode="after")
    def _partition_fits_data(self) -> "Workflow":
        for name, task in self.tasks.items():
            if self.fleet.partition.kind == "natural" and not DATASETS[task.dataset].has_subjects:
                message = f"natural needs subjects, and {task.dataset} (task {name}) has none"
                raise refusal(message, "fleet", "partition")
        return self

    @cached_property
    def layer_of(self) -> dict[str, int]:
        layer: dict[str, int] = {}
        for name, task in self.tasks.items():
            layer[name] = 1 + max((layer[parent] for parent in task.after), default=0)
        return layer

    @cached_property
    def cluster_count(self) -> int:
        return self.clusters or max(Counter(self.layer_of.values()).values())
