"""What tiles and folding cost in time, against `grad_checkpoint`. Needs root.

    python -m examples.benchmarks.tiles
    scripts/standin python -m examples.benchmarks.tiles

The CPU computes a small model for real, and the stand-in a larger one at 4.5 TFLOP/s.
"""

import sys

import mlx.core as mx

from examples.benchmarks.at_mac_speed import Speeds, bench
from examples.benchmarks.plan_times import FULL, MEDIUM, SMALL

ROWS, UPDATES = 8, 4
# Each row's share of the longest.
MIXED = (1, 0.8, 0.6, 0.5, 0.3, 0.25, 0.15, 0.1)


def main():
    on_gpu = mx.default_device() == mx.gpu
    config, tokens, speeds = (MEDIUM, 2048, Speeds(4.5)) if on_gpu else (SMALL, 256, None)
    job = f"{FULL} --num-layers -1 --zero-stage 3 --max-seq-length {tokens + 1}"
    batch = f"--batch-size {ROWS} --iters {UPDATES}"
    # On one rank, only a run from the disk is folded.
    accumulation = f"--batch-size 1 --grad-accumulation-steps {ROWS} --iters {ROWS * UPDATES}"
    accumulation += " --offload all"
    cases = [
        ("A batch of eight rows", [tokens] * ROWS, batch, "seconds", 1.1),
        (
            "Eight micro-batches of mixed lengths",
            [int(share * tokens) for share in MIXED],
            accumulation,
            "compute" if on_gpu else "seconds",
            1.15,
        ),
    ]
    print("| Update | Of | Checkpointed, s | In tiles, s | Ratio |\n" + "|---" * 5 + "|")
    verdicts = []
    with bench() as runs:
        for name, lengths, sizes, figure, most in cases:
            words = [*runs.inputs(lengths, **config), *job.split(), *sizes.split()]
            plain, tiled = (
                getattr(runs.run([*words, *way.split()], speeds, heap=3e9), figure)
                for way in ("--grad-checkpoint", f"--tile-tokens {tokens}")
            )
            cells = f"{plain:.2f} | {tiled:.2f} | {tiled / plain:.2f}"
            print(f"| {name} | {figure} | {cells} |", flush=True)
            verdicts.append(tiled <= most * plain)
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())
