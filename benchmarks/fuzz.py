"""Fuzz what reads bytes from outside: the update decoder and the workflow parser.

    python benchmarks/fuzz.py update --seconds 60
    python benchmarks/fuzz.py workflow --seconds 60

A target may accept an input or refuse it with its one kind of error. Anything else is a fault, as
is an input that takes over 5 CPU-seconds or 1 GiB of memory. Inputs come from a seeded mutator that
knows both formats; `--guided` (pip install atheris) lets coverage pick which to mutate further.
Needs Linux.
"""

import argparse
import contextlib
import gc
import importlib
import json
import os
import random
import resource
import signal
import struct
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import Any
from unittest import mock

import numpy as np
import psutil

from fedflock_common.config import user_code
from fedflock_common.errors import InputError, PeerError
from fedflock_common.links import trace
from fedflock_common.tensors.weights import Weights, check_update, decode, encode
from fedflock_server.workflow import load_workflow, methods

MEMORY_BYTES = 1 << 30
SECONDS_EACH = 5
LONGEST_INPUT = 8192
LONGEST_MESSAGE = 10_000

MODEL: Weights = {
    "weight": np.arange(6, dtype=np.float32).reshape(2, 3),
    "bias": np.ones(2, np.float32),
    "count": np.array(7, np.int64),
}
DTYPES = "BOOL U8 I8 I16 U16 F16 BF16 I32 U32 F32 F64 I64 U64 C64 F4 F8_E4M3 F8_E8M0 F6_E2M3 X"
SIZES = [0, 0, 1, 2, 3, 6, 8, 24, -1, 2**31, 2**32, 2**62, 2**63, 2**64 - 1, 2**64]

WORKFLOWS = [
    b"tasks:\n  a:\n    dataset: iris\n    model: mlp\n",
    b"""\
seed: 1
scheduler: heft
layers: true
clusters: 2
fleet:
  devices: 6
  partition: {dirichlet: 0.3}
  samples_per_second: [150, 600]
  links:
    - wifi
    - {uplink: {trace: link.txt}, downlink: shannon, delay: 20ms, jitter: 1ms}
    - {rate: 2Mbit, changes: [{at: 5s, rate: 1Mbit}], outages: {every: 1min, duration: 2s}}
simulation: {compute: paper, dropout: {present_s: 60, absent_s: 5}}
tasks:
  a: &base
    dataset: digits
    model: lenet
    selector: {name: fedcsga, generations: 3}
    target_accuracy: 82%
    training: [{epochs: 2, learning_rate: 1e-3}, {batch_size: 8}]
  b:
    <<: *base
    after: [a]
    selector: mine.py:Mine
    quorum: 0.5
    deadline_s: 30
""",
]
MINE = "from fedflock_server.selection.random import Random\nclass Mine(Random): pass\n"
WORDS = [
    *rb"""~ true no -1 0 010 0x_ 1:30 1e999 .nan 1e-400 100% 2001-13-45 '' "\0" "\ud800" ? | > ---
    "\UFFFFFFFF" [] {} [[]] {a:} [a,b] *base &base !!int !!set !!binary !!python/name:os.system <<:
    %YAML # mine.py: mine.py:Random link.txt:x ../x.py:y ~nobody-here/x natural fedmix""".split(),
    *(b"\t", b"\r", b"\n", b"\x00", b"\xff\xfe", b"\xef\xbb\xbf", b": ", b"- "),
    *(b"9" * 400, b"9" * 5000, b"[" * 200, b"x" * 300 + b".py:y", "²٣\u2028".encode()),
]


def mutate_bytes(data: bytes, rng: random.Random) -> bytes:
    at = rng.randint(0, len(data))
    other = rng.randint(0, len(data))
    pieces = [rng.randbytes(rng.randint(1, 4)), b"", data[other : other + rng.randint(1, 40)]]
    return data[:at] + rng.choice(pieces) + data[at + rng.choice([0, 1, 4, 20]) :]


def mutate_update(data: bytes, rng: random.Random) -> bytes:
    """Mostly keeps the header valid JSON of the right length, to get past the first checks."""
    end = 8 + int.from_bytes(data[:8], "little")
    try:
        header, body = json.loads(data[8:end]), data[end:]
        entry = header[rng.choice(sorted(header))]
        entry.keys()
    except (ValueError, LookupError, TypeError, AttributeError):
        return mutate_bytes(data, rng)
    shape = rng.choices(SIZES, k=rng.choice([0, 1, 2, 3, 70]))
    match rng.randrange(6):
        case 0:
            entry["dtype"] = rng.choice(DTYPES.split())
        case 1:
            entry[rng.choice(["shape", "data_offsets"])] = shape
        case 2:  # an empty tensor needs no bytes, so any other dimension and any type may pass
            dtype, offsets = rng.choice(DTYPES.split()), [len(body)] * 2
            name = rng.choice(["extra", "", "\x1b[2J", "__metadata__"])
            header[name] = {"dtype": dtype, "shape": [0, *shape], "data_offsets": offsets}
        case 3:
            at = 4 * rng.randint(0, len(body) // 4)
            number = struct.pack("<f", rng.choice([np.nan, np.inf, 3e38, 0]))
            body = body[:at] + number + body[at + 4 :]
        case _:
            return mutate_bytes(data, rng)
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + body


def mutate_workflow(data: bytes, rng: random.Random) -> bytes:
    """Mostly swaps one value, which leaves the YAML readable and tests the schema."""
    if rng.random() < 0.3:
        return mutate_bytes(data, rng)
    words = data.split(b" ")
    at = rng.randrange(len(words))
    values = [n + 1 for n, word in enumerate(words[:-1]) if word.endswith(b":")]
    at = rng.choice(values) if values and rng.random() < 0.8 else at
    words[at] = rng.choice(WORDS) + words[at][len(words[at].rstrip(b",]}\n")) :]
    return b" ".join(words)


@dataclass(frozen=True)
class Target:
    read: Callable[[bytes], object]
    refusal: type[Exception]
    seeds: Sequence[bytes]
    mutate: Callable[[bytes, random.Random], bytes]

    def accepts(self, data: bytes) -> bool:
        try:
            self.read(data)
        except self.refusal as error:
            message = str(error)
            if len(message) > LONGEST_MESSAGE or not message.replace("\n", "").isprintable():
                raise AssertionError(f"a message unfit to show: {message!r:.300}") from error
            return False
        return True

    def inputs(self, seed: int) -> Iterator[bytes]:
        rng = random.Random(seed)
        while True:
            data = rng.choice(self.seeds)
            for _ in range(rng.choice([1, 1, 2, 4])):
                data = self.mutate(data, rng)
            yield data


@contextlib.contextmanager
def update_target() -> Iterator[Target]:
    seeds = [encode(MODEL), encode(MODEL, {"task": "a"})]
    yield Target(lambda data: check_update(decode(data), MODEL), PeerError, seeds, mutate_update)


@contextlib.contextmanager
def workflow_target() -> Iterator[Target]:
    """A workflow can name code and traces. Here it reaches only those of a folder of its own."""
    read_trace = trace._read
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        (folder / "mine.py").write_text(MINE)
        (folder / "link.txt").write_text("1\n2\n3\n")

        def load_inside(reference: str, base: Path) -> object:
            if base != folder or "/" in reference:
                raise ValueError("outside the fuzzer's folder")
            return user_code.load_object(reference, base)

        def read_inside(path: Path) -> Any:
            if path.parent != folder:
                raise ValueError("outside the fuzzer's folder")
            return read_trace(path)

        def read(data: bytes) -> object:
            (folder / "workflow.yaml").write_bytes(data)
            # A run stores its settings, so what is accepted must also be fit for that.
            return json.dumps(load_workflow(folder / "workflow.yaml").model_dump(mode="json"))

        with (
            mock.patch.object(methods, "load_object", load_inside),
            mock.patch.object(trace, "_read", read_inside),
        ):
            yield Target(read, InputError, WORKFLOWS, mutate_workflow)


TARGETS = {"update": update_target, "workflow": workflow_target}


def guide(target: Target, trial: Callable[[bytes], None], seed: int, corpus: Path) -> None:
    atheris = importlib.import_module("atheris")
    for number, data in enumerate(target.seeds):
        (corpus / str(number)).write_bytes(data)
    for function in gc.get_objects():
        package = str(function.__module__).split(".")[0] if type(function) is FunctionType else ""
        if package.startswith(("fedflock", "yaml", "safetensors")):
            atheris.instrument_func(function)

    def mutator(data: bytes, longest: int, seed: int) -> bytes:
        rng = random.Random(seed)
        if rng.random() < 0.3:
            return bytes(atheris.Mutate(data, longest))
        # Often from a valid input, since nearly all that coverage collects is already refused.
        return target.mutate(rng.choice([data, rng.choice(target.seeds)]), rng)[:longest]

    flags = [f"-seed={seed + 1}", f"-max_len={LONGEST_INPUT}", "-verbosity=0"]
    atheris.Setup([sys.argv[0], str(corpus), *flags], trial, custom_mutator=mutator)
    atheris.Fuzz()


class Campaign:
    def __init__(self, target: Target, seconds: float, clean_up: Callable[[], None]) -> None:
        self._target, self._seconds, self._clean_up = target, seconds, clean_up
        self._counts: Counter[str] = Counter()
        self._faults: dict[str, bytes] = {}
        self._slowest_s = 0.0
        self._began_s = time.process_time()

    def trial(self, data: bytes) -> None:
        """Exits once the time is spent, since that is the one way out of atheris."""
        began_s = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, SECONDS_EACH)
        try:
            self._counts["accepted" if self._target.accepts(data) else "refused"] += 1
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a panic in Rust is no Exception
            self._counts["faults"] += 1
            self._faults.setdefault(f"{error!r:.50}", data)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        self._slowest_s = max(self._slowest_s, time.process_time() - began_s)
        if time.process_time() - self._began_s > self._seconds:
            self._report()
            self._clean_up()
            os._exit(bool(self._faults))  # libFuzzer takes an ordinary exit for a crash

    def _report(self) -> None:
        for fault, data in self._faults.items():
            print(f"{fault}\n    {data!r}")
        counts = (f"{self._counts[kind]:,} {kind}" for kind in ("accepted", "refused", "faults"))
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(
            f"{self._counts.total():,} inputs: {', '.join(counts)}; "
            f"slowest {self._slowest_s * 1000:.0f} ms; peak memory {peak_mb:.0f} MiB",
            flush=True,
        )


class TooSlow(BaseException):
    """No Exception, so that the code under test cannot take it for an error of its own."""


def _too_slow(*_: object) -> None:
    raise TooSlow


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=float, default=60, help="of CPU time")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--guided", action="store_true", help="by coverage, with atheris")
    options = parser.parse_args()

    signal.signal(signal.SIGPROF, _too_slow)
    cap = psutil.Process().memory_info().vms + MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    with contextlib.ExitStack() as stack:
        target = stack.enter_context(TARGETS[options.target]())
        campaign = Campaign(target, options.seconds, stack.close)
        if options.guided:
            corpus = stack.enter_context(tempfile.TemporaryDirectory())
            guide(target, campaign.trial, options.seed, Path(corpus))
        for data in target.inputs(options.seed):
            campaign.trial(data)


if __name__ == "__main__":
    main()
