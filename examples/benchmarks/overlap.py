"""How much of the link's and the disk's time compute hides, at a Mac's speeds. Needs root.

    scripts/standin python -m examples.benchmarks.overlap [TFLOP/s ...]

A 0.3B model is fully tuned at stage 3, with eight micro-batches of one 2,048-token row a rank.
"""

import sys

from examples.benchmarks.at_mac_speed import MODEL, Speeds, bench

ROWS, TOKENS, UPDATES = 8, 2048, 3
SET_UPS = {
    "Two ranks, 1 Gbit/s": (1, ""),
    "One rank, 3 GB/s disk": (None, "--offload all --lean-state"),
}


def main(rates):
    print("| TFLOP/s | Set-up | Compute, s | Update, s | Ratio | Sent, GB | Written, GB |")
    print("|---" * 7 + "|")
    with bench() as runs:
        inputs = runs.inputs([TOKENS] * 2 * ROWS, **MODEL)
        for tflops in rates:
            for name, (link, more) in SET_UPS.items():
                speeds = Speeds(tflops, link)
                flags = (
                    f"--fine-tune-type full --num-layers -1 --zero-stage 3 {more} "
                    f"--batch-size {speeds.ranks} --grad-accumulation-steps {ROWS} "
                    f"--iters {ROWS * UPDATES} --max-seq-length {TOKENS + 1} --tile-tokens {TOKENS}"
                )
                got = runs.run([*inputs, *flags.split()], speeds)
                figures = [got.compute, got.seconds, got.seconds / got.compute]
                figures += [got.sent / 1e9, got.written / 1e9]
                cells = " | ".join(f"{figure:.2f}" for figure in figures)
                print(f"| {tflops:g} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main([float(rate) for rate in sys.argv[1:]] or [4.5, 15])
