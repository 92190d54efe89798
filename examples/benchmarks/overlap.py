"""How much of the link's and the disk's time compute hides, at a Mac's speeds. Needs root.

    scripts/standin python -m examples.benchmarks.overlap [TFLOP/s ...]

A model is fully tuned at stage 3, with eight micro-batches of one 2,048-token row a rank.
"""

import sys
from itertools import product

from examples.benchmarks.at_mac_speed import MODEL, Speeds, bench

ROWS, TOKENS, UPDATES = 8, 2048, 2
WIDER = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 16}
MODELS = {"0.3B": MODEL, "0.8B": MODEL | WIDER | {"num_attention_heads": 16}}
SET_UPS = {
    "Two ranks, 1 Gbit/s": (1, ""),
    "One rank, 3 GB/s disk": (None, "--offload all --lean-state"),
}


def main(rates):
    columns = "Compute, s | Update, s | Ratio | Sent, GB | Written, GB"
    print(f"| TFLOP/s | Model | Set-up | {columns} |\n" + "|---" * 8 + "|")
    with bench() as runs:
        for tflops, (size, config) in product(rates, MODELS.items()):
            inputs = runs.inputs([TOKENS] * 2 * ROWS, **config)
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
                print(f"| {tflops:g} | {size} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main([float(rate) for rate in sys.argv[1:]] or [4.5, 15])
