"""Wall-clock time to the target, for real: python -m benchmarks.flower SIDE --seed N

Both sides run eight-devices.yaml: a process and a relay for each device, the same shards, speeds,
starting weights, trainer and validation data. Flower runs its FedAvg in its fastest mode, without
TLS. Its side needs --python, from a venv of its own that holds flwr 1.42 and fedflock. The time
runs from the first round's start to the score that meets the target.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import grpc
import torch

from fedflock.testbed.relay import Relay
from fedflock_client.learners.trainer import Trainer
from fedflock_common.config.seeds import derive_seed
from fedflock_common.data.datasets import data_folder, load
from fedflock_common.data.datasets.partition import partition
from fedflock_common.models.builtin import build_model, get_weights, set_weights
from fedflock_common.models.evaluation import evaluate
from fedflock_server.workflow import load_workflow

WORKFLOW = Path(__file__).parent / "studies/workflows/eight-devices.yaml"
TASK = "fashion"


def flower_part(options, workflow) -> None:
    import flwr

    torch.set_num_threads(1)
    task, fleet, seed = workflow.tasks[TASK], workflow.fleet, workflow.seed
    dataset = load(task.dataset, data_folder(), seed)
    model = build_model(task.model, dataset.train.shape, 10, derive_seed(seed, TASK))
    start = get_weights(model)
    began = []

    class Client(flwr.client.NumPyClient):
        def fit(self, arrays, config):
            weights = dict(zip(start, arrays, strict=True))
            draw = derive_seed(seed, config["round"], options.part)
            trained, _ = trainer.train(
                weights, task.training[0], draw, score_first=False, samples=options.samples
            )
            return list(trained.values()), len(trainer.samples), {}

    class FedAvg(flwr.server.strategy.FedAvg):
        def configure_fit(self, server_round, parameters, client_manager):
            orders = super().configure_fit(server_round, parameters, client_manager)
            began.append(time.monotonic())  # only now have all joined
            return orders

    def score(round, arrays, _):
        set_weights(model, dict(zip(start, arrays, strict=True)))
        if task.reached(evaluate(model, dataset.validation)):
            print(json.dumps({"seconds": time.monotonic() - began[0], "rounds": round}), flush=True)
            os._exit(0)  # Flower has no other way to stop early

    if options.part == "server":
        strategy = FedAvg(
            fraction_evaluate=0,
            min_fit_clients=fleet.devices,
            min_available_clients=fleet.devices,
            initial_parameters=flwr.common.ndarrays_to_parameters(list(start.values())),
            on_fit_config_fn=lambda round: {"round": round},
            evaluate_fn=score,
        )
        config = flwr.server.ServerConfig(num_rounds=task.max_rounds)
        flwr.server.start_server(server_address=options.address, config=config, strategy=strategy)
        sys.exit("Flower missed the target")
    index = int(options.part)
    shard = partition(dataset, fleet.partition, fleet.devices, seed)[index]
    trainer = Trainer(model, dataset.train.subset(shard), fleet.speed(index))
    client = Client().to_client()
    with suppress(grpc.RpcError):  # the server leaves without a word
        flwr.client.start_client(server_address=options.address, client=client, insecure=True)


def run_flower(options, workflow) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    quiet = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
    environment = os.environ | quiet | {"FLWR_LOG_LEVEL": "ERROR"}
    with ExitStack() as stack:

        def start(part: object, address: str) -> subprocess.Popen:
            command = [options.python, "-m", "benchmarks.flower", *sys.argv[1:]]
            command += ["--part", str(part), "--address", address]
            process = stack.enter_context(subprocess.Popen(command, env=environment))
            stack.callback(process.kill)
            return process

        server = start("server", address := f"127.0.0.1:{port}")
        while server.poll() is None and not _listens(port):
            time.sleep(0.2)
        for index, id in enumerate(workflow.fleet.ids):
            channel = workflow.fleet.link(index).channel(workflow.seed, id)
            start(index, stack.enter_context(Relay(address, channel)).address)
        sys.exit(server.wait())


def _listens(port: int) -> bool:
    with socket.socket() as knock:
        return knock.connect_ex(("127.0.0.1", port)) == 0


def run_fedflock(changes: dict) -> None:
    changes |= {"tasks.*.selector": "adaptive", "tasks.*.codec": "auto"}
    sets = [f"--set={key}={value}" for key, value in changes.items()]
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "fedflock", "run", WORKFLOW, "--out", out, *sets]
        subprocess.run(command, stdout=sys.stderr, check=True)
        summary = json.loads(Path(out, "summary.json").read_text())
    rounds = summary["tasks"][TASK]["rounds"]
    print(json.dumps({"seconds": summary["completion_s"], "rounds": rounds}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=["fedflock", "flower"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--rate", type=float, help="by default adaptive chooses, and Flower has 0.03"
    )
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--samples", type=int, default=0, help="Flower's, in place of epochs")
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--part", help=argparse.SUPPRESS)
    parser.add_argument("--address", help=argparse.SUPPRESS)
    options = parser.parse_args()
    changes = {"seed": options.seed, "tasks.*.training.epochs": options.epochs}
    if options.rate:
        changes["tasks.*.training.learning_rate"] = options.rate
    if options.side == "fedflock":
        run_fedflock(changes)
    else:
        (flower_part if options.part else run_flower)(options, load_workflow(WORKFLOW, changes))


if __name__ == "__main__":
    main()
