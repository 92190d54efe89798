"""How much of the transfers' time compute hides, with no GPU. Needs Linux, root and g++.

Compute gets a CPU stream of its own, and `tc` slows the link until it takes about as long. Ring's
threads spin while they wait, and here they would take the cores from compute. So a preloaded
library makes them sleep, except with `--transport spinning`. Copying the bytes still takes the
cores' time. With `--transport idle` a 64th of them is sent, over a link 64 times slower.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import psutil
from hosts import Host, launch, slow_link
from mlx_lm.tuner.trainer import default_loss
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_rank import build
from workloads import MARK, WORKLOADS

from sharded_optim import ShardedOptimizer
from sharded_optim.checkup.benchmark import hidden_share
from sharded_optim.testing import rehearse

WORK, STEPS, THINNER = WORKLOADS["overlap"], 6, 64
SLEEPER = Path(__file__).with_name("sleeper.cpp")


def thin_out(transport: Any) -> None:
    """A gather of weights or gradients then takes its time, and returns this rank's own values."""
    real = transport.collective

    def collective(name: str, x: mx.array) -> Any:
        if x.size < THINNER**2:
            return real(name, x)
        return mx.depends(mx.concatenate([x, x]), [real(name, x[: x.size // THINNER])])

    transport.collective = collective


def timed(tuning: str, overlap: bool, idle: bool) -> tuple[float, ...]:
    """On a rank: the seconds, the bytes and the processor time of a compiled stage 3 step."""
    model = build(WORK)
    if tuning == "lora":
        model.freeze()
        linear_to_lora_layers(model, -1, {"rank": 8, "scale": 20.0, "dropout": 0.0})
    optimizer = ShardedOptimizer(optim.AdamW(1e-5), model)
    optimizer._sharding.cluster.comm.may_overlap &= overlap
    if idle:
        thin_out(optimizer._sharding.cluster.comm.transport)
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
        sent = psutil.net_io_counters().bytes_sent
        marks.append((time.perf_counter(), sent, time.process_time()))
    return tuple(np.median(np.diff(marks, axis=0), axis=0))


def on_a_rank(tuning: str, transport: str, *modes: str) -> None:
    results = {}
    for mode in modes:
        with rehearse(2) if mode == "alone" else contextlib.nullcontext():
            results[mode] = timed(tuning, mode != "serial", transport == "idle" and mode != "alone")
    if mx.distributed.init().rank() == 0:
        print(MARK + json.dumps(results))


def measure(hosts: list[Host], *words: str) -> Any:
    output = launch(hosts, [sys.executable, __file__, "--rank", *words], 900)
    return json.loads(output.partition(MARK)[2].splitlines()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transport", choices=["sleeping", "spinning", "idle"], default="sleeping")
    parser.add_argument("--rank", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank:
        on_a_rank(*args.rank)
        return
    with tempfile.TemporaryDirectory() as folder:
        if args.transport != "spinning":
            compiler = ["g++", "-shared", "-fPIC", SLEEPER, "-o", f"{folder}/sleeper.so"]
            subprocess.run(compiler, check=True)
            os.environ["LD_PRELOAD"] = f"{folder}/sleeper.so {os.environ.get('LD_PRELOAD', '')}"
        print(
            "| Tuning | Link, Mbit/s | Compute, s | Serial, s | Overlapped, s | Busy, s | Hidden |"
        )
        print("|---" * 7 + "|")
        for tuning in ("full", "lora"):
            seconds, both, _ = measure([Host()] * 2, tuning, "real", "serial")["serial"]
            rate = round(8 * both / 2 / seconds / 1e6)
            thinner = THINNER if args.transport == "idle" else 1
            with slow_link(f"{1000 * rate // thinner}kbit", f"{1024 // thinner}kb") as hosts:
                results = measure(hosts, tuning, args.transport, "alone", "serial", "overlapped")
            times, busy = [result[0] for result in results.values()], results["overlapped"][2]
            cells = " | ".join(
                f"{value:.2f}" for value in (*times, busy, hidden_share(*times) or 0)
            )
            print(f"| {tuning} | {rate} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
