"""How much of the transfers' time compute hides, with no GPU. Needs Linux, root and g++.

Compute gets a CPU stream of its own, and `tc` slows the link until it takes about as long. Ring's
threads spin while they wait, and here they would take the cores from compute. So unless `--spin`
is given, a preloaded library makes them sleep.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import psutil
from hosts import Host, launch, slow_link
from mlx_lm.tuner.trainer import default_loss
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_rank import build
from workloads import MARK, WORKLOADS

from sharded_optim import ShardedOptimizer
from sharded_optim.checkup.benchmark import hidden_share
from sharded_optim.testing import rehearse

WORK, STEPS = WORKLOADS["overlap"], 4
SLEEPER = Path(__file__).with_name("sleeper.cpp")


def timed(tuning: str, overlap: bool) -> tuple[float, float]:
    """On a rank: the seconds and the bytes of a compiled stage 3 step."""
    model = build(WORK)
    if tuning == "lora":
        model.freeze()
        linear_to_lora_layers(model, -1, {"rank": 8, "scale": 20.0, "dropout": 0.0})
    optimizer = ShardedOptimizer(optim.AdamW(1e-5), model)
    optimizer._sharding.cluster.comm.may_overlap &= overlap
    state, gradient = [model.state, optimizer.state], nn.value_and_grad(model, default_loss)

    def step(*batch: mx.array) -> None:
        optimizer.update(model, nn.average_gradients(gradient(model, *batch)[1]))

    compiled, marks, compute = mx.compile(step, state, state), [], mx.new_stream(mx.cpu)
    key = mx.random.key(mx.distributed.init().rank())
    tokens = mx.random.randint(0, WORK.vocab, (1, WORK.tokens + 1), key=key)
    for _ in range(STEPS + 1):
        with mx.stream(compute):
            compiled(tokens, mx.array([[0, WORK.tokens]]))
        mx.eval(state)
        marks.append((time.perf_counter(), psutil.net_io_counters().bytes_sent))
    steps = [(b[0] - a[0], b[1] - a[1]) for a, b in itertools.pairwise(marks)]
    return statistics.median(s for s, _ in steps), statistics.median(b for _, b in steps)


def on_a_rank(tuning: str, modes: list[str]) -> None:
    results = {}
    for mode in modes:
        with rehearse(2) if mode == "alone" else contextlib.nullcontext():
            results[mode] = timed(tuning, mode != "serial")
    if mx.distributed.init().rank() == 0:
        print(MARK + json.dumps(results))


def measure(hosts: list[Host], tuning: str, *modes: str) -> Any:
    output = launch(hosts, [sys.executable, __file__, "--rank", tuning, *modes], 900)
    return json.loads(output.partition(MARK)[2].splitlines()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spin", action="store_true", help="leave ring's threads as they are")
    parser.add_argument("--rank", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank:
        on_a_rank(args.rank[0], args.rank[1:])
        return
    with tempfile.TemporaryDirectory() as folder:
        if not args.spin:
            compiler = ["g++", "-shared", "-fPIC", SLEEPER, "-o", f"{folder}/sleeper.so"]
            subprocess.run(compiler, check=True)
            os.environ["LD_PRELOAD"] = f"{folder}/sleeper.so {os.environ.get('LD_PRELOAD', '')}"
        print("| Tuning | Link, Mbit/s | Compute, s | Serial, s | Overlapped, s | Hidden |")
        print("|---" * 6 + "|")
        for tuning in ("full", "lora"):
            seconds, both = measure([Host()] * 2, tuning, "serial")["serial"]
            rate = round(8 * both / 2 / seconds / 1e6)
            with slow_link(f"{rate}mbit") as hosts:
                results = measure(hosts, tuning, "alone", "serial", "overlapped")
            times = [seconds for seconds, _ in results.values()]
            cells = " | ".join(f"{value:.2f}" for value in (*times, hidden_share(*times) or 0))
            print(f"| {tuning} | {rate} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
