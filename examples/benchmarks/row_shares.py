"""A step with equal rows and with `--row-shares 3,1`, when rank 1 is three times slower.

Each rank has a core, and rank 1 shares its core with two busy loops. Needs Linux.

    python -m examples.benchmarks.row_shares
"""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from examples.benchmarks.plan_accuracy import DENSE
from tests.support import cluster
from tests.support.tiny_model import write_model

TOKENS, ROWS = 512, 4


def seconds(folder, *more):
    flags = f"--train --num-layers -1 --batch-size {ROWS} --max-seq-length {TOKENS + 1} --iters 5"
    flags += " --steps-per-report 1 --zero-stage 2"
    command = ["sh", "-c", 'exec taskset -c "$MLX_RANK" "$@"', "sh", sys.executable, "-m"]
    command += ["sharded_lm.lora", "--model", folder / "model", "--data", folder, *flags.split()]
    cluster.succeed(2, [*command, *more], folder)
    rows = (folder / "rank0/adapters/metrics.jsonl").read_text().splitlines()
    return statistics.median(ROWS * TOKENS / json.loads(r)["tokens_per_second"] for r in rows[2:])


def main():
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        write_model((folder := Path(name)) / "model", **DENSE)
        row = json.dumps({"text": "The amber lamp means fog is coming. " * TOKENS})
        (folder / "train.jsonl").write_text(f"{row}\n" * ROWS)
        for _ in range(2):
            loop = ["taskset", "-c", "1", "sh", "-c", "while :; do :; done"]
            stack.callback(subprocess.Popen(loop).kill)
        equal, shared = seconds(folder), seconds(folder, "--row-shares", "3,1")
    print(f"equal rows {equal:.2f} s, row shares {shared:.2f} s: {shared / equal:.2f}")


if __name__ == "__main__":
    main()
