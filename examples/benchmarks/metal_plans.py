"""Plans against real runs on the stand-in for Metal, at sizes where its queue and cache matter.

    scripts/standin python -m examples.benchmarks.metal_plans [seed ...]

Each seeded job gets a budget near what it needs, and the automatic choice. The stand-in allocates
for large kernels and skips their arithmetic, so the weights that come out mean nothing. Exits
non-zero if a plan is off by more than 10%, or if a rank's arrays and cache pass its budget.
"""

import json
import math
import random
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

import mlx.core as mx

from examples.benchmarks.popular import write_rows
from sharded_lm import lora, plan
from sharded_lm.planning import auto
from sharded_lm.planning.planner import MARGIN, Planner
from sharded_lm.planning.set_up import Choice
from tests.support import cluster
from tests.support.skipping import SKIPPING, skip_checks
from tests.support.tiny_model import write_model

TOLERANCE = 0.1
UPDATES = 2
WIDTH = 1024
SHAPE = {"hidden_size": WIDTH, "intermediate_size": 2816, "num_hidden_layers": 8}
SHAPE |= {"num_key_value_heads": 4, "vocab_size": 32000, "torch_dtype": "bfloat16"}
_WINDOWS = {"sliding_window": 256, "layer_types": ["sliding_attention", "full_attention"] * 4}
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 704}
_DELTA = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "full_attention_interval": 4}
KINDS = {
    "dense": {},
    "experts": _EXPERTS | {"model_type": "mixtral", "tie_word_embeddings": False},
    "windows": {"model_type": "gemma3_text", "sliding_window": 256, "sliding_window_pattern": 4},
    "sinks": _EXPERTS | _WINDOWS | {"model_type": "gpt_oss"},
    "recurrent": _DELTA | {"model_type": "qwen3_5", "linear_key_head_dim": 128},
}
EXTRAS = {
    "full": ["", "--lean-state", "--offload all --lean-state", "--trainable *"],
    "LoRA": ["", "--grad-accumulation-steps 2"],
    "QLoRA": ["", "--offload frozen"],
}


@dataclass(frozen=True)
class Job:
    tuning: str
    head_size: int
    ranks: int
    rows: int
    tokens: int
    more: str
    # The budget, as a multiple of the least in which the job fits.
    room: float
    kind: str = "dense"
    # Whether the rows have unlike lengths, up to `tokens`, and masked prompts.
    mixed: bool = False

    @classmethod
    def drawn(cls, seed):
        rng = random.Random(seed)
        tuning = rng.choice(["full", "full", "LoRA", "QLoRA"])
        more = rng.choice(EXTRAS[tuning]) + rng.choice(["", " --grad-checkpoint"])
        sizes = rng.choice([1, 2]), rng.choice([1, 2]), rng.choice([512, 1024, 2048, 4096])
        room = math.exp(rng.uniform(0.01, 1.2))
        return cls(
            tuning,
            rng.choice([64, 128]),
            *sizes,
            more.strip(),
            room,
            list(KINDS)[seed % 5],
            seed % 2 == 1,
        )

    def flags(self, models, folder):
        """Writes the data, and the model unless an earlier job has."""
        quantized = self.tuning == "QLoRA"
        model = models / f"{self.kind}-{self.head_size}-{quantized}"
        if not model.exists():
            config = (
                SHAPE
                | KINDS[self.kind]
                | {"num_attention_heads": WIDTH // self.head_size, "head_dim": self.head_size}
            )
            if quantized:
                config["quantization"] = {"group_size": 64, "bits": 4}
            write_model(model, flat=True, **config)
        batch = self.ranks * self.rows * (2 if self.mixed else 1)
        iters, rng = UPDATES * (2 if "accumulation" in self.more else 1), random.Random(0)
        shares = [rng.uniform(0.1, 1) if self.mixed else 1.1 for _ in range(iters * batch)]
        write_rows(folder, [int(self.tokens * share) for share in shares])
        flags = (
            f"--train --fine-tune-type {'full' if self.tuning == 'full' else 'lora'} "
            f"--num-layers -1 --batch-size {batch} --max-seq-length {self.tokens + 1} "
            f"--iters {iters} --keep-checkpoints 0 {self.more} {'--mask-prompt' * self.mixed}"
        )
        return [*flags.split(), "--model", str(model), "--data", str(folder)]


def train(flags):
    """On a rank: the run's choice, and the peak of the whole command, with loading and saving."""
    skip_checks()
    settled, settle = [], auto.settle
    auto.settle = lambda *arguments: settled.append(settle(*arguments)) or settled[0]
    lora.run(flags)
    return asdict(settled[0].choice), mx.get_peak_memory()


def run(job, models, folder):
    """The choice, its budget, the real peak, and that peak with MLX's cache."""
    flags = job.flags(models, folder)
    args = plan.parse([*flags, "--ranks", str(job.ranks)])
    planner = Planner(args, 0, args.free)
    least = max(planner.peaks(planner.leanest()))
    budget = int(least * MARGIN * job.room)

    flags += ["--memory-budget", str(budget)]
    log = folder / "standin.jsonl"
    env = SKIPPING | {"MLX_STANDIN_LOG": str(log), "MLX_STANDIN_DELAY": "0"}
    env["MLX_STANDIN_TFLOPS"] = "4.5"
    choices, peaks = zip(*cluster.launch(job.ranks, train, folder, flags, env=env, deadline=550))
    # The processes that measure and plan have lines too.
    with_cache = max(json.loads(line)["footprint"] for line in log.read_text().splitlines())
    return Choice.from_json(choices[0]), budget, max(peaks), with_cache


def main(seeds):
    columns = ["Model", "Tuning", "Head size", "Ranks", "Tokens", "Options", "Choice", "Planned MB"]
    columns += ["Measured MB", "Error", "With the cache", "Budget"]
    print(f"| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|")
    failed = False
    with tempfile.TemporaryDirectory() as models:
        for job in map(Job.drawn, seeds):
            with tempfile.TemporaryDirectory() as folder:
                choice, budget, peak, with_cache = run(job, Path(models), Path(folder))
            error = choice.peak_bytes / peak - 1
            set_up = choice.set_up
            chosen = f"stage {set_up.stage}, offload {set_up.offload}, {choice.kept_units} kept"
            chosen += f", tiles of {set_up.tile_tokens}" if set_up.tile_tokens else ""
            chosen += ", recomputing" * set_up.recomputes
            cells = [
                job.kind + ", mixed" * job.mixed,
                job.tuning,
                job.head_size,
                job.ranks,
                f"{job.rows} x {job.tokens}",
            ]
            cells += [job.more and f"`{job.more}`", chosen]
            cells += [f"{choice.peak_bytes / 1e6:.0f}", f"{peak / 1e6:.0f}", f"{error:+.1%}"]
            cells += [f"{with_cache / 1e6:.0f}", f"{budget / 1e6:.0f}"]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
            failed |= abs(error) > TOLERANCE or with_cache > budget
    return failed


if __name__ == "__main__":
    # By its name, which the ranks import.
    from examples.benchmarks import metal_plans

    sys.exit(metal_plans.main([int(seed) for seed in sys.argv[1:]] or range(20)))
