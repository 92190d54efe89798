"""Full fine-tunes of a real model with float32 state, on three seeds, and then with lean state.

The lean run takes the seed whose float32 run ended in the middle. The text is Python's own
language reference, which every installation has in `pydoc_data`.
"""

import argparse
import json
import multiprocessing
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import matplotlib.pyplot as plt
import mlx.core as mx
import mlx.optimizers as optim
import mlx_lm
import numpy as np
from mlx_lm.tuner.trainer import TrainingArgs

import sharded_lm
from sharded_optim import ShardedOptimizer

TOKENS, HELD_OUT = 64, 16


class Curve(dict[int, float]):
    def on_val_loss_report(self, report: dict[str, Any]) -> None:
        self[report["iteration"] + 1] = report["val_loss"]

    def on_train_loss_report(self, _: Any) -> None: ...


def run(name: str, updates: int, seed: int, lean: bool) -> Curve:
    model, tokenizer = mlx_lm.load(name)
    # Topics repeat each other's paragraphs, which would put held-out text into training.
    paragraphs = dict.fromkeys(p for text in topics.values() for p in text.split("\n\n"))
    words = tokenizer.encode("\n\n".join(paragraphs))
    rows = [(words[at : at + TOKENS], 0) for at in range(0, len(words) - TOKENS, TOKENS)]
    valid = rows[:: len(rows) // HELD_OUT][:HELD_OUT]
    train = [row for row in rows if row not in valid]
    adamw = optim.AdamW(optim.cosine_decay(5e-5, updates), bias_correction=True)
    # A CPU multiplies float32 many times faster than bfloat16.
    optimizer = ShardedOptimizer(adamw, model, compute_dtype=mx.float32, lean_state=lean)
    np.random.seed(seed)
    curve = Curve()
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArgs(1, updates, -1, 50, 50, updates, adapter_file=f"{folder}/weights")
        args.clear_cache_threshold = 2**32
        sharded_lm.train(
            model, optimizer, train, valid, args, training_callback=curve, keep_checkpoints=0
        )
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--updates", type=int, default=300)
    parser.add_argument("--plot", type=Path, default=Path("curves.png"))
    args = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(3) as pool:
        jobs = [(args.model, args.updates, seed, False) for seed in range(3)]
        exact = dict(enumerate(pool.starmap(run, jobs)))
    middle = sorted(exact, key=lambda seed: exact[seed][args.updates])[1]
    curves = {f"float32 state, seed {seed}": curve for seed, curve in exact.items()}
    curves[f"lean state, seed {middle}"] = run(args.model, args.updates, middle, lean=True)
    print(json.dumps(curves, indent=1))
    figure, (whole, end) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    for axes, first in ((whole, 0), (end, 2)):
        for label, curve in curves.items():
            points = list(curve.items())[first:]
            axes.plot(*zip(*points), "k--" if "lean" in label else "-", label=label)
        axes.set(xlabel="update", ylabel="validation loss")
    whole.legend()
    figure.savefig(args.plot, dpi=100)


if __name__ == "__main__":
    main()
