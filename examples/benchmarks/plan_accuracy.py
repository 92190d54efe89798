"""The peak memory that `sharded_lm.plan` predicts, against what `sharded_lm.lora` then takes.

    python -m examples.benchmarks.plan_accuracy [auto | part of a row ...]

Prints a Markdown table, and then what the automatic choice does with 30 random jobs and budgets.
Exits non-zero if a plan is off by more than 10%, or if a rank goes over its budget.
"""

import contextlib
import ctypes.util
import json
import math
import random
import re
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import mlx.core as mx

from sharded_lm import lora, plan
from sharded_lm.inputs.errors import InputError
from sharded_lm.planning.planner import Planner
from sharded_optim.testing import rehearse
from tests.support import cluster
from tests.support.tiny_model import write_model

TOLERANCE = 0.1
DENSE = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 10}
DENSE |= {"num_attention_heads": 6, "num_key_value_heads": 2, "vocab_size": 4096}
MOE = DENSE | {"model_type": "mixtral", "intermediate_size": 384, "num_hidden_layers": 6}
MOE |= {"num_local_experts": 6, "num_experts_per_tok": 2, "tie_word_embeddings": False}
HYBRID = DENSE | {"model_type": "qwen3_5", "num_hidden_layers": 4, "head_dim": 64}
HYBRID |= {"linear_num_value_heads": 4, "linear_num_key_heads": 2, "full_attention_interval": 4}
HYBRID |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
MODELS = {"dense": DENSE, "MoE": MOE, "deep": DENSE | {"num_hidden_layers": 24}}
MODELS |= {"hybrid": HYBRID, "small": DENSE | {"num_hidden_layers": 4, "vocab_size": 2048}}


@dataclass(frozen=True)
class Run:
    model: str
    tuning: str
    checkpoint: bool
    tokens: int
    ranks: int
    stage: int | str = 3
    accumulation: int = 1
    more: str = ""

    def cells(self):
        ranks = f"{self.ranks} real" if self.ranks <= 2 else f"{self.ranks} rehearsed"
        checkpoint = "yes" if self.checkpoint else "no"
        cells = [self.model, self.tuning, checkpoint, self.tokens, ranks, self.stage]
        return " | ".join(map(str, [*cells, self.accumulation, self.more and f"`{self.more}`"]))


RUNS = [
    Run("dense", "full", True, 1024, 2),
    Run("dense", "full", True, 1024, 2, more="--lean-state"),
    Run("dense", "full", True, 1024, 2, more="--trainable *"),
    Run("dense", "full", True, 1024, 2, more="--shares 1,3"),
    Run("dense", "full", True, 1024, 2, stage=0),
    Run("dense", "full", True, 1024, 1, more="--offload all"),
    Run("dense", "full", True, 1024, 2, 3, 2, "--offload all --lean-state"),
    Run("dense", "LoRA", True, 1024, 1, more="--offload frozen"),
    Run("dense", "LoRA", False, 1024, 2),
    Run("deep", "LoRA", True, 128, 1, more="--offload frozen"),
    Run("deep", "full", False, 128, 1, more="--offload all"),
    Run("dense", "QLoRA", False, 32, 2),
    Run("dense", "full", False, 128, 2, stage=2),
    Run("dense", "full", False, 128, 2, stage=1),
    Run("MoE", "full", False, 512, 2),
    Run("MoE", "QLoRA", True, 32, 2),
    Run("MoE", "full", True, 32, 8),
    Run("hybrid", "LoRA", True, 256, 1),
    Run("dense", "full", False, 128, 8, stage=1, accumulation=3),
    Run("deep", "full", False, 128, 8),
]


def prepare(run, folder):
    """Write the run's model and data, and return its flags."""
    quantized = {"quantization": {"group_size": 64, "bits": 4}} if run.tuning == "QLoRA" else {}
    model = write_model(folder / "model", **MODELS[run.model] | quantized)
    texts = (f"{n} " + "The amber lamp means fog is coming. " * (run.tokens // 4) for n in range(8))
    (folder / "train.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    flags = (
        f"--train --fine-tune-type {'full' if run.tuning == 'full' else 'lora'} --num-layers -1 "
        f"--batch-size {run.ranks} --max-seq-length {run.tokens + 1} --zero-stage {run.stage} "
        f"--iters {2 * run.accumulation} --grad-accumulation-steps {run.accumulation} "
        f"--keep-checkpoints 0 {'--grad-checkpoint' * run.checkpoint} {run.more}"
    )
    return [*flags.split(), "--model", str(model), "--data", str(folder)]


def planned(run, flags):
    args = plan.parse([*flags, "--ranks", str(run.ranks)])
    planner = Planner(args)
    return max(planner.peaks(planner.given(run.stage)))


def train(flags, rehearsed):
    """On a rank: the peak of the whole command, loading and saving included."""
    with rehearse(rehearsed) if rehearsed else contextlib.nullcontext():
        lora.run(flags)
    return mx.get_peak_memory()


def on_ranks(count, function, folder, *arguments):
    blas = ctypes.util.find_library("openblas") if sys.platform == "linux" else None
    env = {"LD_PRELOAD": blas, "OPENBLAS_NUM_THREADS": "1"} if blas else {}
    # On the stand-in for Metal, the host then queues ahead at these small sizes as it does at any.
    env["MLX_STANDIN_DELAY"] = "0.02"
    return cluster.launch(count, function, folder, *arguments, env=env, deadline=550)


def measured(ranks, flags, folder):
    """The worst rank's peak."""
    real, rehearsed = (ranks, 0) if ranks <= 2 else (1, ranks)
    return max(on_ranks(real, train, folder, flags, rehearsed))


def accuracy(names):
    print(
        "| Model | Tuning | Checkpoint | Tokens | Ranks | Stage | Accumulation | Options ", end=""
    )
    print("| Planned MB | Measured MB | Error |\n" + "|---" * 11 + "|")
    for run in (run for run in RUNS if not names or any(name in run.cells() for name in names)):
        with tempfile.TemporaryDirectory() as name:
            flags = prepare(run, Path(name))
            guess, truth = planned(run, flags), measured(run.ranks, flags, Path(name))
        error = guess / truth - 1
        print(
            f"| {run.cells()} | {guess / 1e6:.1f} | {truth / 1e6:.1f} | {error:+.1%} |", flush=True
        )
        yield abs(error) <= TOLERANCE


def within(flags, budgets):
    """On a rank: its peak, or None if the run was refused before it made a folder of results."""
    try:
        return train([*flags, "--memory-budget", str(budgets[mx.distributed.init().rank()])], 0)
    except InputError as error:
        assert "cannot fit" in str(error) and not list(Path().glob("adapters/*"))
        return None


def automatic(seeds=range(30)):
    print("\n| Job | Budgets MB | Chosen | Peaks MB |\n" + "|---" * 4 + "|")
    for seed in seeds:
        rng = random.Random(seed)
        tuning, ranks = rng.choice(["full", "full", "LoRA", "QLoRA"]), rng.choice([1, 2, 2])
        more = rng.choice(["", "", "--lean-state", "--optimizer sgd"])
        sizes = rng.choice([32, 64, 128]), ranks, "auto", rng.choice([1, 1, 3])
        run = Run(rng.choice(["small", "dense", "MoE"]), tuning, rng.random() < 0.5, *sizes, more)
        with tempfile.TemporaryDirectory() as name:
            flags = prepare(run, Path(name))
            del flags[(at := flags.index("--zero-stage")) : at + 2]
            # Around what stage 3 needs, where the choice is hardest.
            need = planned(replace(run, stage=3), flags)
            budgets = [int(need * math.exp(rng.uniform(-0.4, 0.8))) for _ in range(ranks)]
            peaks = on_ranks(ranks, within, Path(name), flags, budgets)
            said = (Path(name) / "log0").read_text()
        chosen = ", ".join(
            re.findall(r"plan  (stage \d|frozen|the shares are [\d:]+|\d+ units)", said)
        )
        cells = [" ".join(f"{size / 1e6:.0f}" for size in row if size) for row in (budgets, peaks)]
        job = run.cells().replace(" | ", " ")
        print(f"| {job} | {cells[0]} | {chosen or 'refused'} | {cells[1]} |", flush=True)
        yield all((peak or 0) <= budget for peak, budget in zip(peaks, budgets))


def main(names):
    verdicts = list(accuracy(names)) if names != ["auto"] else []
    verdicts += automatic() if not names or "auto" in names else []
    return not all(verdicts)


if __name__ == "__main__":
    # By its name, which the ranks import.
    from examples.benchmarks import plan_accuracy

    sys.exit(plan_accuracy.main(sys.argv[1:]))
