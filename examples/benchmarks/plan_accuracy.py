"""The peak memory that `sharded_lm.plan` predicts, against what `sharded_lm.lora` then takes.

    python -m examples.benchmarks.plan_accuracy [auto | part of a row ...]

Prints two Markdown tables. Exits non-zero if a plan is off by more than 10%, or if
`--zero-stage auto` goes over a budget.
"""

import contextlib
import ctypes.util
import json
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx

from sharded_lm import lora, plan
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


@dataclass(frozen=True)
class Run:
    model: str
    tuning: str
    checkpoint: bool
    tokens: int
    ranks: int
    stage: int | str = 3
    accumulation: int = 1

    def cells(self):
        ranks = "2 real" if self.ranks == 2 else f"{self.ranks} rehearsed"
        checkpoint = "yes" if self.checkpoint else "no"
        cells = [self.model, self.tuning, checkpoint, self.tokens, ranks, self.stage]
        return " | ".join(map(str, [*cells, self.accumulation]))


RUNS = [
    Run("dense", "full", False, 32, 2),
    Run("dense", "full", True, 512, 2),
    Run("dense", "QLoRA", False, 32, 2),
    Run("MoE", "full", False, 512, 2),
    Run("MoE", "QLoRA", True, 32, 2),
    Run("dense", "full", False, 128, 2, stage=2),
    Run("dense", "full", False, 128, 2, stage=1),
    Run("dense", "full", False, 128, 2, stage=0),
    Run("dense", "full", False, 32, 8),
    Run("dense", "full", False, 512, 8),
    Run("dense", "full", True, 32, 8, accumulation=3),
    Run("dense", "QLoRA", True, 256, 8),
    Run("MoE", "full", True, 32, 8),
    Run("MoE", "full", True, 512, 8),
    Run("MoE", "QLoRA", False, 256, 8),
    Run("dense", "full", False, 128, 8, stage=1, accumulation=3),
    Run("deep", "full", False, 128, 8),
]
AUTO = Run("dense", "full", False, 32, 8, stage="auto", accumulation=3)
BUDGETS_MB = [320, 200, 130, 105, 85]
REASON = r"stage (\d) sends .* peak at (\S+) MB(?: with (\d+) units kept)?, and send (\S+) MB"


def prepare(run, folder):
    """Write the run's model and data, and return its flags."""
    quantized = {"quantization": {"group_size": 64, "bits": 4}} if run.tuning == "QLoRA" else {}
    model = write_model(folder / "model", **MODELS[run.model] | quantized)
    row = json.dumps({"text": "The amber lamp means fog is coming. " * (run.tokens // 4)})
    (folder / "train.jsonl").write_text(f"{row}\n" * run.ranks)
    flags = (
        f"--train --fine-tune-type {'lora' if quantized else 'full'} --num-layers -1 "
        f"--batch-size {run.ranks} --max-seq-length {run.tokens + 1} --zero-stage {run.stage} "
        f"--iters {max(3, 2 * run.accumulation)} --grad-accumulation-steps {run.accumulation} "
        f"--keep-checkpoints 0 {'--grad-checkpoint' * run.checkpoint}"
    )
    return [*flags.split(), "--model", str(model), "--data", str(folder)]


def planned(run, flags):
    args = plan.parse([*flags, "--ranks", str(run.ranks)])
    return Planner(args, budget=0).peak(args, run.stage).total


def train(flags, rehearsed):
    """On a rank: the peak of the whole command, loading and saving included."""
    with rehearse(rehearsed) if rehearsed else contextlib.nullcontext():
        lora.run(flags)
    return mx.get_peak_memory()


def measured(ranks, flags, folder):
    """The worst rank's peak."""
    blas = ctypes.util.find_library("openblas") if sys.platform == "linux" else None
    env = {"LD_PRELOAD": blas, "OPENBLAS_NUM_THREADS": "1"} if blas else {}
    real, rehearsed = (2, 0) if ranks == 2 else (1, ranks)
    return max(cluster.launch(real, train, folder, flags, rehearsed, env=env, deadline=550))


def accuracy(names):
    print("| Model | Tuning | Checkpoint | Tokens | Ranks | Stage | Accumulation ", end="")
    print("| Planned MB | Measured MB | Error |\n" + "|---" * 10 + "|")
    for run in (run for run in RUNS if not names or any(name in run.cells() for name in names)):
        with tempfile.TemporaryDirectory() as name:
            flags = prepare(run, Path(name))
            guess, truth = planned(run, flags), measured(run.ranks, flags, Path(name))
        error = guess / truth - 1
        print(
            f"| {run.cells()} | {guess / 1e6:.1f} | {truth / 1e6:.1f} | {error:+.1%} |", flush=True
        )
        yield abs(error) <= TOLERANCE


def escalation():
    print("\n| Budget MB | Stage | Units kept | Planned MB | Measured MB | Sent per update MB |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as name:
        flags = prepare(AUTO, Path(name))
        for budget in BUDGETS_MB:
            peak = measured(AUTO.ranks, [*flags, "--memory-budget", f"{budget}MB"], Path(name))
            said = (Path(name) / "log0").read_text()
            stage, guess, kept, sent = re.search(REASON, said).groups("0")
            print(
                f"| {budget} | {stage} | {kept} | {guess} | {peak / 1e6:.1f} | {sent} |", flush=True
            )
            yield peak <= budget * 1e6


def main(names):
    verdicts = list(accuracy(names)) if names != ["auto"] else []
    verdicts += escalation() if not names or "auto" in names else []
    return not all(verdicts)


if __name__ == "__main__":
    # By its name, which the ranks import.
    from examples.benchmarks import plan_accuracy

    sys.exit(plan_accuracy.main(sys.argv[1:]))
