"""Planned times against real ones, and the automatic choice against all that could be tried.

    python -m examples.benchmarks.plan_times cpu [job ...]
    scripts/standin python -m examples.benchmarks.plan_times metal [job ...]
    scripts/standin python -m examples.benchmarks.plan_times choice [seed ...]

`cpu` computes for real. The others run at a Mac's speeds. All need root. Nothing in the planner is
fitted to these runs: it gets the speeds that a run measures, and those that the stand-in was given.
"""

import copy
import random
import sys
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from pathlib import Path

from examples.benchmarks.at_mac_speed import MODEL, Speeds, bench
from examples.benchmarks.metal_plans import KINDS
from sharded_lm import plan
from sharded_lm.planning import pace
from sharded_lm.planning.planner import MARGIN, Planner
from sharded_optim import integration

FULL = "--fine-tune-type full"
QUANTIZED = {"quantization": {"group_size": 64, "bits": 4}}
BF16 = {"torch_dtype": "bfloat16"}
SMALL = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 6}
SMALL |= {"num_attention_heads": 6, "num_key_value_heads": 2, "vocab_size": 4096}
TINY = SMALL | {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
MOE = SMALL | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
MOE |= {"intermediate_size": 512, "tie_word_embeddings": False}
LARGE_MOE = MOE | {"hidden_size": 768, "intermediate_size": 1024, "num_hidden_layers": 2}
MEDIUM = MODEL | {"num_hidden_layers": 8}
SHALLOW = MODEL | {"num_hidden_layers": 6, "vocab_size": 8000}
TWO, FAST_TWO, SLOW_DISK = Speeds(4.5, 1), Speeds(15, 1), Speeds(4.5, disk=0.5e9)


@cache
def this_host():
    """The stand-in has a Mac's GPU, but this machine's processor feeds it."""
    speeds = integration.measure_speeds()
    return {"build": speeds.build, "queue": speeds.queue, "pause": speeds.pause}


@dataclass(frozen=True)
class Job:
    name: str
    config: dict
    tokens: int
    flags: str
    speeds: Speeds | None = None
    rows: int = 1
    accumulation: int = 1
    # Whether an update's rows have unlike lengths, up to `tokens`.
    mixed: bool = False

    @property
    def ranks(self):
        return self.speeds.ranks if self.speeds else 1

    def words(self, runs):
        batch = self.ranks * self.rows
        sizes = (
            f"--num-layers -1 --batch-size {batch} --max-seq-length {self.tokens + 1} "
            f"--grad-accumulation-steps {self.accumulation} --iters {3 * self.accumulation}"
        )
        lengths = [self.tokens // (1 + row * self.mixed) for row in range(batch)]
        inputs = runs.inputs(lengths, **self.config)
        return [*inputs, *sizes.split(), *self.flags.split()]

    def planner(self, args, budget, free=()):
        if not self.speeds:
            return Planner(
                args,
                budget,
                free,
                speeds=[pace.measured(str(Path(args.data).parent), with_disk=True)],
            )
        mac = integration.Speeds.of_a_mac(self.speeds.tflops)
        mac = replace(mac, read=self.speeds.disk, write=self.speeds.disk, **this_host())
        return Planner(args, budget, free, (self.speeds.link_gbits or 1) * pace.GIGABIT, [mac])


ON_CPU = [
    Job("fp32", SMALL, 256, f"{FULL} --zero-stage 3"),
    Job("fp32, long rows", SMALL, 1024, f"{FULL} --zero-stage 2 --grad-checkpoint"),
    Job("fp32, SGD", SMALL, 128, f"{FULL} --zero-stage 1 --optimizer sgd", rows=4),
    Job("fp32, lean state", SMALL, 256, f"{FULL} --zero-stage 3 --lean-state"),
    Job("fp32, on disk", SMALL, 256, f"{FULL} --zero-stage 3 --offload all"),
    Job("fp32, tiles", SMALL, 256, f"{FULL} --zero-stage 3 --tile-tokens 256", rows=3),
    Job("fp32, LoRA", SMALL, 512, "--zero-stage 2"),
    Job("fp32, DoRA", SMALL, 256, "--zero-stage 2 --fine-tune-type dora"),
    Job(
        "LoRA, folded", SMALL, 128, "--zero-stage 3 --offload frozen --tile-tokens 128", None, 1, 4
    ),
    Job("small experts", MOE, 256, f"{FULL} --zero-stage 3"),
    Job("large experts", LARGE_MOE, 128, f"{FULL} --zero-stage 3"),
    Job("bf16", TINY | BF16, 128, f"{FULL} --zero-stage 3"),
    Job("bf16, QLoRA", TINY | BF16 | QUANTIZED, 64, "--zero-stage 3"),
]
ON_METAL = [
    Job("stage 3", MEDIUM, 2048, f"{FULL} --zero-stage 3", TWO),
    Job("stage 2", MEDIUM, 2048, f"{FULL} --zero-stage 2", TWO, rows=2),
    Job("stage 1", MEDIUM, 1024, f"{FULL} --zero-stage 1", TWO, accumulation=4),
    Job("folded", MEDIUM, 2048, f"{FULL} --zero-stage 3 --tile-tokens 2048", TWO, 1, 4),
    Job("checkpointed", MEDIUM, 4096, f"{FULL} --zero-stage 3 --grad-checkpoint", FAST_TWO),
    Job("shares", MEDIUM, 2048, f"{FULL} --zero-stage 3 --shares 1,3", TWO),
    Job("LoRA in shards", MEDIUM, 2048, "--zero-stage 3", TWO),
    Job("LoRA from disk", MEDIUM, 1024, "--zero-stage 3 --offload frozen", SLOW_DISK),
    Job("QLoRA from disk", MEDIUM | QUANTIZED, 4096, "--zero-stage 3 --offload frozen", SLOW_DISK),
    Job("all on disk", MEDIUM, 2048, f"{FULL} --zero-stage 3 --offload all", SLOW_DISK),
    Job(
        "lean, folded",
        MEDIUM,
        2048,
        f"{FULL} --zero-stage 3 --offload all --lean-state --tile-tokens 2048",
        SLOW_DISK,
        accumulation=4,
    ),
    Job("long rows", MEDIUM, 8192, "--zero-stage 3 --offload frozen --tile-tokens 2048", SLOW_DISK),
    *(
        Job(
            f"mixed rows, {kind}",
            MEDIUM | {"head_dim": 128} | config,
            4096,
            "--zero-stage 2",
            Speeds(2),
            4,
            mixed=True,
        )
        for kind, config in KINDS.items()
    ),
]


def planned_against_measured(runs, jobs, tolerance):
    print("| Job | Planned, s | Measured, s | Error |\n" + "|---" * 4 + "|")
    for speeds, group in groupby(
        sorted(jobs, key=lambda job: str(job.speeds)), lambda job: job.speeds
    ):
        planned, heap = [], 0
        for job in group:
            words = job.words(runs)
            args = plan.parse([*words, "--ranks", str(job.ranks)])
            planner, stage = job.planner(args, 0), args.zero_stage
            planned.append((job.name, words, planner.times(planner.given(stage)).total))
            heap = max(heap, planner.peak(planner.given(stage)).total)
        measured = runs.run_each([(words, None) for _, words, _ in planned], speeds, heap)
        for (name, _, seconds), got in zip(planned, measured, strict=True):
            error = seconds / got.seconds - 1
            print(f"| {name} | {seconds:.2f} | {got.seconds:.2f} | {error:+.0%} |", flush=True)
            yield abs(error) <= tolerance


def drawn(seed):
    rng = random.Random(seed)
    name, config, flags = rng.choice(
        [("full", SHALLOW, FULL)] * 2 + [("LoRA", SHALLOW, ""), ("QLoRA", SHALLOW | QUANTIZED, "")]
    )
    speeds = Speeds(rng.choice([2, 4.5]), rng.choice([None, 1, 1]), rng.choice([0.3e9, 1e9]))
    job = Job(name, config, rng.choice([512, 1024]), flags, speeds, *rng.choice([(1, 4), (2, 2)]))
    return job, rng.uniform(1.05, 2.5)


def set_ups(planner, args):
    """Each exact set-up that fits, by its name. The budget keeps units and shortens folds."""
    fixed = copy.copy(planner)
    fixed.free = ()
    has_base = args.fine_tune_type != "full"
    for stage in planner.stages():
        for offload in ["none", "frozen"] if stage == 3 and has_base else ["none"]:
            for tile in [0, args.max_seq_length - 1] if stage > 1 else [0]:
                if choice := fixed.changed(offload=offload, tile_tokens=tile).choose([stage]):
                    yield choice


def name_of(choice):
    choice = choice.set_up
    parts = [f"stage {choice.stage}", *["on disk"] * (choice.offload != "none")]
    if choice.tile_tokens:
        parts += [f"tiles of {choice.tile_tokens}", f"folds of {choice.fold}"]
    return ", ".join(parts)


def automatic_against_all(runs, seeds):
    print("| Job | Automatic choice | Seconds | Tried | Fastest | Ratio |\n" + "|---" * 6 + "|")
    for job, room in map(drawn, seeds):
        words = job.words(runs)
        args = plan.parse([*words, "--ranks", str(job.ranks)])
        planner = job.planner(args, 0, args.free)
        planner.budget = int(room * MARGIN * max(planner.peaks(planner.leanest())))
        automatic = planner.choose()
        choices = {name_of(choice): choice for choice in [*set_ups(planner, args), automatic]}
        jobs = [(words, choice) for choice in choices.values()]
        measured = runs.run_each(jobs, job.speeds, planner.budget)
        seconds = {name: got.seconds for name, got in zip(choices, measured, strict=True)}
        fastest, ours = min(seconds, key=seconds.get), seconds[name_of(automatic)]
        name = f"{job.name}, {job.accumulation} x {job.rows} x {job.tokens}, {job.speeds}"
        figures = f"{ours:.2f} | {len(seconds)} | {fastest} | {ours / seconds[fastest]:.2f}"
        print(f"| {name} | {name_of(automatic)} | {figures} |", flush=True)
        yield ours <= 1.1 * seconds[fastest]


def main(part, *names):
    with bench() as runs:
        if part == "choice":
            return not all(list(automatic_against_all(runs, list(map(int, names)) or range(10))))
        jobs, tolerance = {"cpu": (ON_CPU, 0.25), "metal": (ON_METAL, 0.2)}[part]
        jobs = [job for job in jobs if not names or job.name in names]
        return not all(list(planned_against_measured(runs, jobs, tolerance)))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
