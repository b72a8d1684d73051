"""Exports a run's status in Prometheus's text format. The metric names and labels are stable."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fedflock_server.state.records import TaskStatus
from fedflock_server.web.status import DeviceState, Status
from fedflock_server.web.view import PageView

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Samples = Iterable[tuple[list[str], float | None]]

_DEVICE_METRICS = (
    ("rounds_total", "rounds", "Rounds for which the device was chosen."),
    ("rounds_missed_total", "rounds_missed", "Rounds in which the device's update did not count."),
    ("rounds_ended_total", "rounds_ended", "Rounds in which the device finished last."),
    ("silent_seconds", "silent_s", "Time since the device's last message."),
    ("temperature_celsius", "temperature_c", "The temperature that the device last reported."),
)


def exposition(view: PageView) -> bytes:
    return generate_latest(_StatusCollector(view.status))


@dataclass
class _StatusCollector(Collector):
    """A Prometheus collector that yields the run, task and device metrics of one `Status`."""

    status: Status

    def collect(self) -> Iterator[Metric]:
        status, tasks = self.status, self.status.tasks.items()
        yield _family("remaining_seconds", "Estimated time left.", [], [([], status.remaining_s)])
        sent = [(["up"], status.bytes_up), (["down"], status.bytes_down)]
        yield _family("transferred_bytes_total", "Models and updates sent.", ["direction"], sent)
        flags = [([name, s], t.status == s) for name, t in tasks for s in get_args(TaskStatus)]
        yield _family("task_status", "1 for the task's current status.", ["task", "status"], flags)
        rounds = [([name], task.rounds) for name, task in tasks]
        yield _family("task_rounds_total", "Committed rounds.", ["task"], rounds)
        scores = [([name, task.metric], task.standing[0]) for name, task in tasks]
        yield _family("task_validation", "The last validation score.", ["task", "metric"], scores)
        kinds = Counter((each.task, each.kind) for each in status.warnings)
        warned = [(list(labels), number) for labels, number in kinds.items()]
        yield _family("warnings", "The number of warnings that hold.", ["task", "kind"], warned)
        states = Counter(device.state for device in status.devices)
        counts = [([state], states[state]) for state in get_args(DeviceState)]
        yield _family("devices", "The number of devices in each state.", ["state"], counts)
        for name, key, meaning in _DEVICE_METRICS:
            samples = (([device.id], getattr(device, key)) for device in status.devices)
            yield _family(f"device_{name}", meaning, ["device"], samples)


def _family(name: str, meaning: str, labels: list[str], samples: Samples) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"fedflock_{name}", meaning, labels=labels)
    for values, figure in samples:
        if figure is not None:
            family.add_metric(values, figure)
    return family
