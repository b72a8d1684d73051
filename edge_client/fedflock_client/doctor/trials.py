"""Whatever may load torch runs in a child process: a wrong build kills the one that loads it."""

import logging
import multiprocessing
import platform
import signal
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from logging.handlers import BufferingHandler
from multiprocessing.connection import Connection
from pathlib import Path

from fedflock_client import device
from fedflock_client.doctor.finding import Finding
from fedflock_client.options import DeviceOptions
from fedflock_client.telemetry import usable_cores
from fedflock_common.config.settings import unknown
from fedflock_common.config.user_code import load_object
from fedflock_common.data.own_data import OwnData, Source, open_source
from fedflock_common.data.own_data.names import listing
from fedflock_common.data.own_data.wire import read_rules
from fedflock_common.errors import InputError
from fedflock_common.io.text import count
from fedflock_common.models.score import REGRESSION_LOSSES
from fedflock_common.wire.messages import read_loss
from fedflock_common.wire.v1.fleet_pb2 import GetTasksResponse, Task

_JETSON_RELEASE = Path("/etc/nv_tegra_release")
_OTHER_TORCH = (
    "install another build: deploy/install.sh finds one that runs on this board, "
    "and docs/boards.md lists those that were tried"
)
_SIGNALS: dict[int, str] = {
    signal.SIGILL: "an illegal instruction: it was built for a newer processor",
    signal.SIGKILL: "SIGKILL, probably for want of memory",
}
# Faults that the workflow's rules may cure. Only a device that has joined is told those.
_UP_TO_THE_WORKFLOW = ("in the workflow", "has no array of labels")


def check_torch() -> list[Finding]:
    return list(_in_child("torch", _OTHER_TORCH, _try_torch))


def check_files(
    options: DeviceOptions, tasks: GetTasksResponse | None, torch_works: bool
) -> Iterator[Finding]:
    if options.data or options.models or tasks:
        cure = "check each --data and --model on its own, to find which"
        yield from _in_child("data", cure, _try_files, options, tasks, torch_works)


def _in_child(
    subject: str, cure: str, trial: Callable[..., Iterator[Finding]], *arguments: object
) -> Iterator[Finding]:
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_relay, args=(writer, subject, cure, trial, arguments))
    child.start()
    writer.close()
    try:
        with reader:
            while (finding := reader.recv()) is not None:
                yield finding
    except EOFError:
        child.join()
        yield Finding("fail", subject, _last_words(child.exitcode or 0), cure)
    finally:
        child.kill()
        child.join()


def _last_words(status: int) -> str:
    if status >= 0:
        return f"it ended the process, with status {status}"
    return f"it died of {_SIGNALS.get(-status) or signal.strsignal(-status)}"


def _relay(
    writer: Connection,
    subject: str,
    cure: str,
    trial: Callable[..., Iterator[Finding]],
    arguments: tuple[object, ...],
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    try:
        for finding in trial(*arguments):
            writer.send(finding)
    except Exception as error:
        writer.send(Finding("fail", subject, f"{type(error).__name__}: {error}", cure))
    writer.send(None)


def _try_torch() -> Iterator[Finding]:
    """It trains, since some builds import well and die in their first convolution."""
    import torch

    if torch.__version__ < "2.2.0a0":
        yield Finding("fail", "torch", f"{torch.__version__} is older than 2.2", _OTHER_TORCH)
        return
    from fedflock_common.models.builtin import build_model, compute_device

    try:
        torch.ones(1).numpy()
    except RuntimeError:
        text = f"{torch.__version__} cannot use the installed numpy"
        yield Finding("fail", "torch", text, "pip install 'numpy<2'")
        return
    where = compute_device()
    model = build_model("lenet", (1, 28, 28), 10, seed=0)
    model(torch.ones(32, 1, 28, 28, device=where)).sum().backward()
    if where.type == "cuda":
        place = torch.cuda.get_device_name()
    else:
        place = f"{count(usable_cores(), 'core')} ({platform.machine()})"
    text = f"{torch.__version__} trains on {place}, with Python {platform.python_version()}"
    if where.type == "cpu" and _JETSON_RELEASE.exists():
        cure = "install NVIDIA's torch for your JetPack, and put this user in the group `video`"
        yield Finding("warn", "torch", f"{text}; this Jetson's GPU is idle", cure)
    else:
        yield Finding("ok", "torch", text)


def _try_files(
    options: DeviceOptions, tasks: GetTasksResponse | None, torch_works: bool
) -> Iterator[Finding]:
    by_name = {task.name: task for task in tasks.tasks} if tasks else {}
    own = [name for name, task in by_name.items() if task.HasField("rules")]
    sound = set(by_name) - set(own)
    for name in options.data:
        if tasks and name not in own:
            why = unknown("task", name, own) if own else "every task uses a built-in dataset"
            yield Finding("warn", "data", f"--data {name} is not used: {why}")
        elif (yield from _report("data", _try_data, options, name, by_name.get(name))):
            sound.add(name)
    if by_name and len(own) == len(by_name) and not options.data.keys() & own:
        yield Finding("fail", "data", "none for any task", f"add --data {own[0]}=PATH")
    if not torch_works:
        if options.models:
            yield Finding("warn", "model", "not checked, until torch works")
        return
    for choice in options.models:
        yield from _report("model", _try_model, options, choice)
    for name in sorted(sound & by_name.keys()):
        yield from _report("task", _try_task, options, tasks, by_name[name])


def _report(
    subject: str, trial: Callable[..., Finding | None], *arguments: object
) -> Generator[Finding, None, bool]:
    """The trial's finding, then what the client would warn of. Returns whether it passed."""
    log, notices = logging.getLogger("fedflock"), BufferingHandler(capacity=1000)
    log.addHandler(notices)
    try:
        finding = trial(*arguments)
    except InputError as error:
        finding = Finding("fail", subject, str(error))
    finally:
        log.removeHandler(notices)
    if finding:
        yield finding
    if subject != "task":  # which reads the data again
        for text in dict.fromkeys(record.getMessage() for record in notices.buffer):
            yield Finding("warn", subject, text)
    return not finding or finding.level == "ok"


def _try_data(options: DeviceOptions, name: str, task: Task | None) -> Finding:
    reference = options.data[name]
    device.check_files(replace(options, data={name: reference}, models=()))
    if task:
        regression = read_loss(task.loss) in REGRESSION_LOSSES
        source = open_source(reference, Path(), read_rules(task.rules), regression)
    else:
        try:
            source = _open_without_rules(reference)
        except InputError as error:
            if not any(sign in str(error) for sign in _UP_TO_THE_WORKFLOW):
                raise
            cure = "if the workflow says so, all is well; check again once this device has joined"
            return Finding("warn", "data", f"{name}: {error}", cure)
    about = source.describe()
    labels = f"of {listing(about.classes)}" if about.classes else "with numbers as labels"
    return Finding("ok", "data", f"{name}: {count(len(source), 'sample')} {labels}")


def _open_without_rules(reference: str) -> Source:
    try:
        return open_source(reference, Path(), OwnData(), regression=False)
    except InputError as error:
        if "`loss: mse`" not in str(error):
            raise
        return open_source(reference, Path(), OwnData(), regression=True)


def _try_model(options: DeviceOptions, choice: str) -> Finding:
    device.check_files(replace(options, data={}, models=[choice]))
    reference = choice.partition("=")[2] or choice
    try:
        build = load_object(reference, Path())
    except ValueError as error:
        return Finding("fail", "model", str(error))
    if not callable(build):
        return Finding("fail", "model", f"{reference} is no function or class")
    return Finding("ok", "model", f"{reference} loads")


def _try_task(options: DeviceOptions, tasks: GetTasksResponse, task: Task) -> Finding | None:
    """What the client does on joining. It needs the layout that the fleet agreed on."""
    from fedflock_client.learners.worker import TorchWorker

    data = {name: path for name, path in options.data.items() if name == task.name}
    worker = TorchWorker(replace(options, data=data))
    if not task.HasField("layout"):  # or a built-in dataset, which it would have to download
        try:
            worker.model_name(task)
        except InputError as error:
            raise InputError(f"{task.name}: {error}") from None
        return None
    held = worker.prepare(GetTasksResponse(tasks=[task], share=tasks.share)).get(task.name)
    if held is None:
        return Finding("fail", "task", f"{task.name}: --shard leaves this device no samples")
    speed = 1 / held.seconds_per_sample[0]
    text = f"{task.name}: trains on {count(held.samples, 'sample')}, at {speed:,.0f} a second"
    return Finding("ok", "task", text)
