"""Our time beside stock mlx-lm's and Unsloth's, on rows of three shapes.

    scripts/standin python -m examples.benchmarks.peers metal [job ...]
    scripts/standin python -m examples.benchmarks.peers ranks
    python -m examples.benchmarks.peers cpu PYTHON

`metal` times whole commands, with a GPU of 13 TFLOP/s that skips large kernels' arithmetic. `ranks`
needs root, for a slow link. `cpu` trains the real SmolLM2. PYTHON is that of an environment of its
own, which has unsloth_zoo.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx

from examples.benchmarks import popular
from examples.benchmarks.hosts import Host, launch, slow_link
from tests.support.skipping import SKIPPING, skip_checks
from tests.support.tiny_model import write_model

MARK = "measured: "
METAL = SKIPPING | {"MLX_STANDIN_DELAY": "0", "MLX_STANDIN_MEMORY": str(2**36)}


@dataclass(frozen=True)
class Job:
    model: str
    lengths: list
    prompts: tuple = (0.5, 0)
    flags: str = "--mask-prompt"
    epochs: int = 1
    batch: int = 4


def shaped(kind, rows=400, model="Qwen3-4B", **more):
    return Job(model, popular.lengths_of(kind, rows), popular.ROWS[kind][2:], **more)


JOBS = {
    "instructions": shaped("instructions"),
    "chats": shaped("chats"),
    "tools": shaped("tools"),
    "three epochs": shaped("chats", flags="--mask-prompt --grad-checkpoint", epochs=3),
    "full rows": Job("Qwen3-4B", [600] * 400, flags="--max-seq-length 513"),
    "a batch of one": shaped("chats", batch=1, flags=""),
    "short rows": Job("Qwen3-0.6B", [54] * 400, flags="", epochs=4),
}


def timed(command, env):
    """The seconds of the whole command and of its training, and its peak."""
    began = time.perf_counter()
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return time.perf_counter() - began, *json.loads(done.stdout.rpartition(MARK)[2])


def train(which, *flags):
    """In a process of its own."""
    from mlx_lm import lora as stock
    from mlx_lm.tuner import trainer

    from sharded_lm import lora

    if "MLX_STANDIN_SKIP_ABOVE" in os.environ:
        skip_checks()
        # The stand-in's memory, and not what happens to be free on this machine.
        flags += ("--memory-budget", METAL["MLX_STANDIN_MEMORY"]) * (which == "ours")
    # Both commands start their trainer by making its display.
    starts, display = [], trainer.TrainUI
    trainer.TrainUI = lambda *a, **k: starts.append(time.perf_counter()) or display(*a, **k)
    sys.argv = [which, *flags]
    {"ours": lora.main, "stock": stock.main}[which]()
    print(MARK + json.dumps([time.perf_counter() - starts[0], mx.get_peak_memory()]))


def command(which, flags):
    return [sys.executable, "-m", "examples.benchmarks.peers", "train", which, *flags.split()]


def inputs(job, folder):
    model = folder / job.model
    if not model.exists():
        write_model(model, flat=True, **popular.MODELS[job.model] | popular.FOUR_BITS)
        mx.clear_cache()
    data = popular.write_rows(Path(tempfile.mkdtemp(dir=folder)), job.lengths, *job.prompts)
    # mlx-lm asks for these, and is told to draw no batch of them.
    (data / "valid.jsonl").write_text(
        "".join((data / "train.jsonl").read_text().splitlines(True)[:16])
    )
    places = f"--model {model} --data {data} --adapter-path {data / 'out'}"
    return f"{places} --train --val-batches 0 --save-every 9999 {job.flags}"


def on_metal(folder, names):
    print(
        "| Rows | Stock, s | Ours, s | Ratio | From the first step | Peaks, GB |\n"
        + "|---" * 6
        + "|"
    )
    env = METAL | {"MLX_STANDIN_TFLOPS": "13"}
    for name in names or JOBS:
        job = JOBS[name]
        flags = f"{inputs(job, folder)} --batch-size {job.batch}"
        flags += f" --iters {job.epochs * len(job.lengths) // job.batch}"
        stock, ours = timed(command("stock", flags), env), timed(command("ours", flags), env)
        ratios = f"{stock[0] / ours[0]:.2f} | {stock[1] / ours[1]:.2f}"
        peaks = f"{stock[2] / 1e9:.1f} and {ours[2] / 1e9:.1f}"
        print(f"| {name} | {stock[0]:.0f} | {ours[0]:.0f} | {ratios} | {peaks} |", flush=True)


def on_unlike_ranks(folder, updates=5):
    """QLoRA from the disk. Each rank by itself, and then both."""
    job = shaped("chats", 16 * updates)
    flags = f"{inputs(job, folder)} --batch-size 16 --iters {updates} --offload frozen"
    own = " ".join(command("ours", flags))
    settings = " ".join(f"{name}={value}" for name, value in METAL.items())

    def rates(hosts, speeds):
        """Tokens a second, as the run reports them; and runs a second, with the last save."""
        out = Path(tempfile.mkdtemp(dir=folder))
        speed = f"speeds=({speeds}); MLX_STANDIN_TFLOPS=${{speeds[${{MLX_RANK:-0}}]}}"
        said = launch(hosts, ["bash", "-c", f"{speed} {settings} {own} --adapter-path {out}"], 900)
        report = json.loads((out / "metrics.jsonl").read_text())
        return report["real_tokens_per_second"], 1 / json.loads(said.rpartition(MARK)[2])[0]

    with ThreadPoolExecutor() as pool:  # They mostly wait for their GPUs.
        fast, slow = pool.map(rates, [[Host()]] * 2, ["4", "2"])
    with slow_link("200mbit", "256kb") as hosts:
        both = rates(hosts, "4 2")
    shares = [together / (one + other) for one, other, together in zip(fast, slow, both)]
    print(f"{fast[0]:.0f} and {slow[0]:.0f} tokens a second alone, {both[0]:.0f} together")
    print(f"That is {shares[0]:.0%} of their sum, or {shares[1]:.0%} with the last save")


def on_the_cpu(folder, python, rows=8):
    from mlx_lm import convert

    convert("HuggingFaceTB/SmolLM2-135M-Instruct", str(model := folder / "model"), dtype="float32")
    print("| Rows | Stock, s | Unsloth, s | Ours, s |\n" + "|---" * 4 + "|")
    for kind, (_, _, *prompts) in popular.ROWS.items():
        count = rows if kind == "instructions" else rows // 2
        # In this tokenizer each digit is a token, and the template adds thirty.
        lengths = [max(20, length - 24) for length in popular.lengths_of(kind, count)]
        data = popular.write_rows(folder / kind, lengths, *prompts, letters="0123456789")
        (data / "valid.jsonl").write_text((data / "train.jsonl").read_text())
        flags = (
            f"--model {model} --data {data} --adapter-path {data / 'out'} --train --val-batches 0"
        )
        at_4 = f"{flags} --batch-size 4 --iters {count // 4}"
        # Stock is fastest so, with no padding.
        at_1 = f"{flags} --batch-size 1 --grad-accumulation-steps 4 --iters {count}"
        script = Path(__file__).with_name("unsloth_rank.py")
        commands = [command("stock", at_1), [python, script, model, data]]
        found = [timed(one, {})[1] for one in (*commands, command("ours", at_4))]
        print(f"| {kind} | {' | '.join(f'{seconds:.0f}' for seconds in found)} |", flush=True)


def main(part, *more):
    if part == "train":
        return train(*more)
    with tempfile.TemporaryDirectory() as name:
        if part == "metal":
            return on_metal(Path(name), more)
        return on_unlike_ranks(Path(name)) if part == "ranks" else on_the_cpu(Path(name), *more)


if __name__ == "__main__":
    main(*sys.argv[1:])
