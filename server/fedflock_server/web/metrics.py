"""A status in Prometheus's text format. The names and labels are kept for good."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fedflock_server.state.records import TaskStatus
from fedflock_server.web.status import DeviceState, Status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Samples = Iterable[tuple[list[str], float | None]]


def exposition(status: Status) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Figures(status))
    return generate_latest(registry)


@dataclass(eq=False)
class _Figures(Collector):
    status: Status

    def collect(self) -> Iterator[Metric]:
        status, tasks = self.status, self.status.tasks.items()
        yield _family("remaining_seconds", "The run's estimate.", [], [([], status.remaining_s)])
        yield _family(
            "transferred_bytes_total",
            "Of models and updates.",
            ["direction"],
            [(["up"], status.bytes_up), (["down"], status.bytes_down)],
        )
        yield _family(
            "task_status",
            "1 for the status that the task has.",
            ["task", "status"],
            (
                ([name, each], t.status == each)
                for name, t in tasks
                for each in get_args(TaskStatus)
            ),
        )
        yield _family(
            "task_rounds_total", "Committed.", ["task"], (([name], t.rounds) for name, t in tasks)
        )
        yield _family(
            "task_validation",
            "The last score on validation data.",
            ["task", "metric"],
            (([name, task.metric], task.standing[0]) for name, task in tasks),
        )
        states = Counter(device.state for device in status.devices)
        yield _family(
            "devices",
            "How many are in each state.",
            ["state"],
            (([state], states[state]) for state in get_args(DeviceState)),
        )
        for name, key, meaning in (
            ("rounds_total", "rounds", "That it was chosen for."),
            ("rounds_missed_total", "rounds_missed", "In which its update did not count."),
            ("rounds_ended_total", "rounds_ended", "In which it was the last to finish."),
            ("silent_seconds", "silent_s", "Since it was last heard."),
            ("temperature_celsius", "temperature_c", "As it last reported."),
        ):
            samples = (([device.id], getattr(device, key)) for device in status.devices)
            yield _family(f"device_{name}", meaning, ["device"], samples)


def _family(name: str, meaning: str, labels: list[str], samples: Samples) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"fedflock_{name}", meaning, labels=labels)
    for values, figure in samples:
        if figure is not None:
            family.add_metric(values, figure)
    return family
