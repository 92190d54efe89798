"""How much of the link's and the disk's time compute hides, at a Mac's speeds. Needs root.

    scripts/standin python -m examples.benchmarks.overlap [0.3B@4.5 ...]

A model is fully tuned at stage 3, with eight micro-batches of one 2,048-token row a rank.
"""

import sys
from itertools import product

from examples.benchmarks.at_mac_speed import MODEL, Speeds, bench
from sharded_lm import plan
from tests.support.planning import peak

ROWS, TOKENS, UPDATES = 8, 2048, 2
WIDER = {"hidden_size": 1536, "intermediate_size": 4224, "num_attention_heads": 12}
MODELS = {"0.3B": MODEL, "0.6B": MODEL | WIDER}
SET_UPS = {
    "Two ranks, 1 Gbit/s": (1, ""),
    "One rank, 3 GB/s disk": (None, "--offload all --lean-state"),
}


def measured(runs, tflops, config, link, more):
    speeds = Speeds(tflops, link)
    flags = (
        f"--fine-tune-type full --num-layers -1 --zero-stage 3 {more} "
        f"--batch-size {speeds.ranks} --grad-accumulation-steps {ROWS} "
        f"--iters {ROWS * UPDATES} --max-seq-length {TOKENS + 1} --tile-tokens {TOKENS}"
    )
    words = [*runs.inputs([TOKENS] * 2 * ROWS, **config), *flags.split()]
    args = plan.parse([*words, "--ranks", str(speeds.ranks)])
    return runs.run(words, speeds, heap=peak(args, 3).total)


def main(cases):
    columns = "Compute, s | Update, s | Ratio | Sent, GB | Written, GB"
    print(f"| TFLOP/s | Model | Set-up | {columns} |\n" + "|---" * 8 + "|")
    with bench() as runs:
        for case, (name, set_up) in product(cases, SET_UPS.items()):
            size, tflops = case.split("@")
            got = measured(runs, float(tflops), MODELS[size], *set_up)
            figures = [got.compute, got.seconds, got.seconds / got.compute]
            figures += [got.sent / 1e9, got.written / 1e9]
            cells = " | ".join(f"{figure:.2f}" for figure in figures)
            print(f"| {tflops} | {size} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["0.6B@4.5", "0.6B@15", "0.3B@4.5"])
