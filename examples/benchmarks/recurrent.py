"""Qwen3.5's recurrent layers in chunks, against mlx-lm's loop over the tokens.

    scripts/standin python -m examples.benchmarks.recurrent [plans | runs]

Prints the plans of Qwen3.5-4B under QLoRA, and then a small Qwen3.5's real peak, plan and time.
Exits non-zero if the 4B needs over 8 GB at 2,048 tokens, if a plan of ours is off by over 10%, or
if the small model takes more than a quarter of stock's memory, or more time.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import mlx.core as mx
from mlx_lm.tuner import callbacks

from sharded_lm import lora, plan
from tests.support import cluster
from tests.support.planning import peak
from tests.support.tiny_model import write_model

TOLERANCE = 0.1
QWEN = {"model_type": "qwen3_5", "full_attention_interval": 4, "tie_word_embeddings": True}
QWEN |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
LARGE = QWEN | {"hidden_size": 2560, "intermediate_size": 9216, "num_hidden_layers": 32}
LARGE |= {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256}
LARGE |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "vocab_size": 248320}
LARGE |= {"quantization": {"group_size": 64, "bits": 4}}
SMALL = QWEN | {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
SMALL |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "vocab_size": 2048}
TOKENS = 512


def flags_for(model, tokens, checkpoint):
    flags = f"--num-layers -1 --batch-size 1 --max-seq-length {tokens + 1}".split()
    return [*flags, *["--grad-checkpoint"] * checkpoint, "--model", str(model)]


def planned(flags, stage):
    args = plan.parse([*flags, "--ranks", "1"])
    return peak(args, stage).total


def plans(folder):
    (folder / "config.json").write_text(json.dumps(LARGE))
    print("| Tokens | Stock's plan, GB | Ours, GB |\n|---|---|---|")
    for tokens in (2048, 8192):
        stock, ours = (planned(flags_for(folder, tokens, True), stage) for stage in (0, 3))
        print(f"| {tokens:,} | {stock / 1e9:,.1f} | {ours / 1e9:.1f} |", flush=True)
        if tokens == 2048:
            yield ours <= 8e9


class Timer(callbacks.TrainingCallback):
    def __init__(self):
        self.seconds = []

    def on_train_loss_report(self, report):
        self.seconds.append(1 / report["iterations_per_second"])


def train(flags):
    """On a rank: the whole command's peak, and the seconds of a step after the first."""
    timer = Timer()
    callbacks.get_reporting_callbacks = lambda *_, **__: timer
    lora.run(flags)
    return mx.get_peak_memory(), statistics.median(timer.seconds[1:])


def runs(folder):
    model = write_model(folder / "model", **SMALL)
    row = json.dumps({"text": "The amber lamp means fog is coming. " * (TOKENS // 4)})
    (folder / "train.jsonl").write_text(f"{row}\n")
    print("| Checkpoint | Run | Planned MB | Measured MB | Error | Seconds a step |")
    print("|---" * 6 + "|")
    for checkpoint in (True, False):
        flags = [*flags_for(model, TOKENS, checkpoint), "--data", str(folder)]
        flags += ["--train", "--iters", "3", "--steps-per-report", "1"]
        results = {}
        for name, stage in (("stock", 0), ("ours", 3)):
            work = Path(tempfile.mkdtemp(dir=folder))
            staged = [*flags, "--zero-stage", str(stage)]
            ((peak, seconds),) = cluster.launch(1, train, work, staged, deadline=550)
            guess = planned(flags, stage)
            results[name] = peak, seconds, guess / peak - 1
            cells = ["yes" if checkpoint else "no", name, f"{guess / 1e6:.0f}", f"{peak / 1e6:.0f}"]
            cells += [f"{guess / peak - 1:+.1%}", f"{seconds:.2f}"]
            print(f"| {' | '.join(cells)} |", flush=True)
        (stock_peak, stock_seconds, _), (peak, seconds, error) = results.values()
        yield peak <= stock_peak / 4 and seconds <= stock_seconds and abs(error) <= TOLERANCE


def main(names):
    verdicts = []
    for part in (plans, runs):
        if not names or part.__name__ in names:
            with tempfile.TemporaryDirectory() as folder:
                verdicts += part(Path(folder))
            print()
    return not verdicts or not all(verdicts)


if __name__ == "__main__":
    # By its name, which the ranks import.
    from examples.benchmarks import recurrent

    sys.exit(recurrent.main(sys.argv[1:]))
