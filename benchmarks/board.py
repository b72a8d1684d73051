"""Measure a board's work on one core: python -m benchmarks.board passes|run|steps|tuning

passes  A device fine-tunes the last layer of a frozen ResNet-18, with the cache and without it.
run     The same through `fedflock run`, with a server that scores each round.
steps   A step of each built-in model, against a plain PyTorch loop on tensors that are ready.
tuning  What a device's trial of channels-last and mixed precision predicts, and what it gains.

The photos are CIFAR-10's, from the datasets' folder, enlarged and saved as JPEG files.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from PIL import Image
from safetensors.numpy import load_file

from fedflock_client.learners.autotune import autotune
from fedflock_client.learners.shard import Shard
from fedflock_client.learners.trainer import Trainer
from fedflock_client.learners.worker import TorchWorker
from fedflock_client.options import DeviceOptions
from fedflock_common.data.datasets import Samples, data_folder, load
from fedflock_common.data.datasets.samples import Scaling
from fedflock_common.data.own_data import open_source
from fedflock_common.data.own_data.image_cache import SETTLING_S
from fedflock_common.models.builtin import build_model, get_weights
from fedflock_common.models.evaluation import Objective
from fedflock_common.models.training import Training
from fedflock_common.wire.orders import Order
from fedflock_common.wire.v1 import fleet_pb2 as pb
from fedflock_server.jobs.run import open_run
from fedflock_server.workflow import load_workflow

MODEL = """
import torchvision

def build(shape, outputs):
    return torchvision.models.resnet18(num_classes=outputs)
"""
WORKFLOW = """
fleet: {devices: 1}
tasks:
  photos:
    dataset: {path: train, validation: validation, image_size: 224}
    model: model.py:build
    freeze: [conv1, bn1, layer1, layer2, layer3, layer4]
    normalize: imagenet
    max_rounds: 5
    work_plan: epochs
    training: {optimizer: adam, learning_rate: 0.001, batch_size: 32}
"""
SHAPES = {
    "mlp": (30,),
    "autoencoder": (30,),
    "cnn1d": (9, 128),
    "lenet": (1, 28, 28),
    "scattering": (1, 28, 28),
    "resnet18": (3, 32, 32),
}


def write_project(folder: Path, photos: int, side: int) -> None:
    source = load("cifar10", data_folder(), 0).train
    for number in range(photos + photos // 5):
        part = "train" if number < photos else "validation"
        (target := folder / part / str(source.labels[number])).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(source.inputs[number].transpose(1, 2, 0))
        image.resize((side, side)).save(target / f"{number}.jpg", quality=90)
    (folder / "model.py").write_text(MODEL)
    (folder / "workflow.yaml").write_text(WORKFLOW)
    time.sleep(SETTLING_S)


def passes(folder: Path) -> None:
    workflow = load_workflow(folder / "workflow.yaml")
    with open_run(workflow, folder / "out", folder) as run:
        source = open_source("train", folder, workflow.tasks["photos"].own_data, False)
        run.builder.negotiate_layout("photos", {"device": source.describe()})
        tasks = pb.GetTasksResponse(tasks=[run.task_message("photos")], share=run.share_message(0))
        start = run.models["photos"].state
    results, training = {}, workflow.tasks["photos"].training[0]
    for megabytes in (0, 4000):
        options = DeviceOptions(
            state=folder / f"device-{megabytes}",
            data={"photos": str(folder / "train")},
            models=[f"{folder}/model.py:build"],
            threads=1,
            cache_mb=megabytes,
        )
        (worker := TorchWorker(options)).prepare(tasks)
        weights, seconds = dict(start), []
        for number in range(3):
            order = Order(
                id=number, work="train", task="photos", round=number, training=training, seed=number
            )
            started = time.perf_counter()
            weights, _ = worker.perform(order, weights, threading.Event())
            seconds.append(time.perf_counter() - started)
        results[megabytes] = seconds, weights
        print(f"--cache-size {megabytes}: passes take", *(f"{s:.3f}" for s in seconds), "s")
    (plain_s, plain), (cached_s, cached) = results.values()
    print(f"the second pass: {cached_s[0] / cached_s[1]:.0f} times as fast as the first,", end=" ")
    print(f"and {min(plain_s) / cached_s[1]:.0f} times as fast as any without the cache")
    print_difference(plain, cached)
    print(f"the cache has {(options.state / 'cache/cache.db').stat().st_size / 1e6:.0f} MB")


def end_to_end(folder: Path) -> None:
    models = []
    for megabytes in ("0", "4000"):
        out, started = folder / f"out-{megabytes}", time.perf_counter()
        command = [sys.executable, "-m", "fedflock", "run", "workflow.yaml", "--out", out]
        variables = os.environ | {"FEDFLOCK_CACHE_SIZE": megabytes}
        subprocess.run(command, cwd=folder, env=variables, check=True, capture_output=True)
        whole_s = time.perf_counter() - started
        rounds = [json.loads(line) for line in (out / "rounds.jsonl").read_text().splitlines()]
        completion_s = json.loads((out / "summary.json").read_text())["completion_s"]
        print(f"cache of {megabytes} MB: {whole_s:.1f} s in all, completion_s {completion_s:.1f}")
        print("  compute_s:", *(f"{each['devices'][0]['compute_s']:.2f}" for each in rounds))
        print("  rounds end at:", *(f"{each['finished_s']:.2f}" for each in rounds))
        models.append(load_file(out / "models/photos.safetensors"))
    print_difference(*models)


def print_difference(first: dict, second: dict) -> None:
    most = max(float(np.abs(first[name] - second[name]).max()) for name in first)
    print(f"the weights differ by at most {most:.1g}")


def step_seconds(name: str, shape: tuple[int, ...]) -> tuple[float, float]:
    """Of the plain loop and of ours, as medians of processor time. A batch has 32 samples."""
    steps, turns = (3, 2) if name == "resnet18" else (50, 11)
    rng, is_autoencoder = np.random.default_rng(0), name == "autoencoder"
    values = rng.integers(256, size=(32 * steps, *shape))
    values = values.astype(np.uint8 if len(shape) == 3 else np.float32)
    samples = Samples(values, rng.integers(10, size=len(values)), Scaling.fit(values))
    model = build_model(name, shape, shape[0] if is_autoencoder else 10, 0)
    objective = Objective("reconstruction" if is_autoencoder else "cross_entropy")
    trainer, start = Trainer(model, samples, objective=objective), get_weights(model)
    inputs, labels = map(torch.from_numpy, samples.batch(np.arange(len(values))))
    loss = torch.nn.MSELoss() if is_autoencoder else torch.nn.CrossEntropyLoss()

    def plain() -> None:
        optimizer = torch.optim.SGD(model.train().parameters(), 0.001, 0.9)
        for batch in torch.randperm(len(inputs)).split(32):
            optimizer.zero_grad()
            loss(model(inputs[batch]), (inputs if is_autoencoder else labels)[batch]).backward()
            optimizer.step()

    def ours() -> None:
        trainer.train(start, Training(learning_rate=0.001), 0, score_first=False)

    seconds = {plain: [], ours: []}
    for turn in range(turns):
        for side in random.Random(turn).sample([*seconds], 2):
            started = time.process_time()
            side()
            seconds[side].append((time.process_time() - started) / steps)
    return median(seconds[plain]), median(seconds[ours])


def tuning() -> None:
    """MobileNetV2, trained whole on batches of 8 photos of 224 pixels."""
    import torchvision

    values = np.random.default_rng(0).integers(256, size=(8, 3, 224, 224), dtype=np.uint8)
    samples, training = Samples(values, np.arange(8), Scaling.fit(values)), Training(batch_size=8)
    shard = Shard(Trainer(torchvision.models.mobilenet_v2(num_classes=8), samples), 8, [training])
    before_s = shard.calibrate(training)
    predicted = autotune("tuning", shard, training, before_s)
    gained, mixed = before_s / shard.calibrate(training), shard.trainer.mixed_precision
    print(f"predicted {predicted:.2f}, gained {gained:.2f}; mixed precision: {mixed}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["passes", "run", "steps", "tuning"])
    parser.add_argument("--photos", type=int, default=200)
    parser.add_argument("--side", type=int, default=224, help="of the files, in pixels")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.what == "tuning":
        tuning()
        return
    if arguments.what == "steps":
        print("| model | sample | plain PyTorch, ms | fedflock, ms |\n|---|---|---|---|")
        for name, shape in SHAPES.items():
            plain, ours = (1e3 * each for each in step_seconds(name, shape))
            print(f"| `{name}` | {' x '.join(map(str, shape))} | {plain:.3g} | {ours:.3g} |")
        return
    with tempfile.TemporaryDirectory() as folder:
        write_project(Path(folder), arguments.photos, arguments.side)
        (passes if arguments.what == "passes" else end_to_end)(Path(folder))


if __name__ == "__main__":
    main()
