"""What offloading saves and costs, on one rank. Needs Linux, and root for `speed` and `cap`.

python -m examples.benchmarks.offload [memory] [speed] [cap]
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import mlx.core as mx
import psutil
from mlx_lm.utils import load_tokenizer

from sharded_lm import lora
from sharded_optim.disk.speed import measure_disk
from tests.support import cluster
from tests.support.tiny_model import DATA, write_model

DEEP = {"hidden_size": 768, "intermediate_size": 2560, "num_hidden_layers": 48}
DEEP |= {"num_attention_heads": 12, "num_key_value_heads": 12, "vocab_size": 8192}
REAL, CAP = "HuggingFaceTB/SmolLM2-135M-Instruct", 700 * 10**6
USUAL = "--train --num-layers -1 --batch-size 1 --steps-per-report 1 --keep-checkpoints 0"
FULL = "--fine-tune-type full --trainable *"


def train(flags):
    """On a rank: MLX's peak, and how far the resident size rose after the imports."""
    load_tokenizer(flags[flags.index("--model") + 1])
    before = psutil.Process().memory_info().rss
    lora.run(flags)
    highest = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return mx.get_peak_memory(), highest - before


@contextlib.contextmanager
def limited(nbytes):
    """A command's prefix that caps its memory, the page cache included."""
    root = Path("/sys/fs/cgroup")
    old = (root / "memory").is_dir()
    group = (root / "memory" if old else root) / f"sharded-optim-{os.getpid()}"
    group.mkdir()
    try:
        (group / ("memory.limit_in_bytes" if old else "memory.max")).write_text(str(nbytes))
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")]
    finally:
        group.rmdir()


def empty_page_cache():
    os.sync()
    Path("/proc/sys/vm/drop_caches").write_text("1")


def run(folder, model, tokens, more, prefix=()):
    row = json.dumps({"text": "The amber lamp means fog is coming. " * tokens})
    (folder / "train.jsonl").write_text(f"{row}\n")
    flags = f"{USUAL} --max-seq-length {tokens + 1} --zero-stage 3 {more}".split()
    flags += ["--model", str(model), "--data", str(folder)]
    cluster.succeed(1, [*prefix, *cluster.call(train, flags)], folder, deadline=1500)
    rows = (folder / "rank0/adapters/metrics.jsonl").read_text().splitlines()
    seconds = [tokens / json.loads(row)["tokens_per_second"] for row in rows]
    return *json.loads((folder / "rank0/result.json").read_text()), statistics.median(seconds[1:])


def memory(folder):
    model = write_model(folder / "deep", **DEEP)
    base = (model / "model.safetensors").stat().st_size
    print(f"A float32 base of 48 blocks and {base / 1e9:.2f} GB, at 32 tokens")
    for offload in ("frozen", "none"):
        _, grown, _ = run(folder, model, 32, f"--iters 3 --offload {offload}")
        print(f"LoRA, offload {offload}: the resident size grows by {grown / base:.2f} of the base")
    peak, grown, _ = run(folder, model, 32, f"--iters 2 {FULL} --offload all")
    print(f"full, offload all: bytes a parameter: {4 * peak / base:.2f} at MLX's peak, ", end="")
    print(f"{4 * grown / base:.2f} resident", flush=True)


def speed(folder):
    """Each offloaded run has too little memory to cache its files, so each step reads the disk."""
    model = write_model(folder / "shallow", **DEEP | {"num_hidden_layers": 16})
    print("This disk reads and writes", *(f"{rate / 1e9:.2f} GB/s" for rate in measure_disk(None)))
    for offload, more in (("frozen", "--grad-checkpoint"), ("all", f"{FULL} --grad-checkpoint")):
        _, _, in_memory = run(folder, model, 512, f"--iters 4 {more} --offload none")
        empty_page_cache()
        with limited(1400 * 10**6 if offload == "all" else 700 * 10**6) as prefix:
            before = psutil.disk_io_counters()
            _, _, on_disk = run(folder, model, 512, f"--iters 4 {more} --offload {offload}", prefix)
            read = (psutil.disk_io_counters().read_bytes - before.read_bytes) / 4e9
        print(f"{offload}: {on_disk:.2f} s a step, {on_disk / in_memory:.2f} of ", end="")
        print(f"{in_memory:.2f} s in memory; {read:.2f} GB a step came from the disk", flush=True)


def cap(folder):
    command = [sys.executable, "-m", "sharded_lm.lora", "--model", REAL, "--data", str(DATA)]
    command += ["--batch-size", "1", "--test", "--test-batches", "-1", "--compute-dtype", "fp32"]
    tune = "--train --fine-tune-type full --num-layers -1 --iters 12 --learning-rate 5e-5"
    tune += " --val-batches 1 --keep-checkpoints 0"
    for name, more in {
        "untrained": "--adapter-path= --zero-stage 3 --offload frozen",
        "stock": f"{tune} --zero-stage 0 --compute-dtype none",
        "offload all": f"{tune} --zero-stage 3 --offload all",
    }.items():
        with limited(CAP) as prefix:
            words = [*prefix, *command, *more.split()]
            done = subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=1500)
        said = [line for line in done.stdout.splitlines() if "Test loss" in line]
        print(
            f"under {CAP / 1e6:.0f} MB, {name}: exit status {done.returncode}.", *said, flush=True
        )


if __name__ == "__main__":
    # By its name, which the rank imports.
    from examples.benchmarks import offload as module

    for part in sys.argv[1:] or ["memory", "speed", "cap"]:
        with tempfile.TemporaryDirectory() as name:
            getattr(module, part)(Path(name))
