"""What fits on which Macs and how long it takes, by the planner.

    scripts/standin python -m examples.benchmarks.fits

All blocks train on 1,000 rows of 2,048 tokens, eight to an update, at 4.5 TFLOP/s over Gigabit. MLX
is taken to have three quarters of each Mac's memory.
"""

import json
import tempfile
from pathlib import Path

from examples.benchmarks.popular import FOUR_BITS, MODELS
from sharded_lm import plan
from sharded_lm.planning.planner import Planner
from sharded_lm.planning.text import duration
from sharded_lm.planning.whole_run import whole_run
from sharded_optim.integration import size_text

JOBS = {
    "4B, full": (MODELS["Qwen3-4B"], "--fine-tune-type full"),
    "70B, QLoRA": (MODELS["Llama-70B"] | FOUR_BITS, ""),
}
CASES = [
    ("70B, QLoRA", [16], ""),
    ("4B, full", [16], "--offload all --lean-state"),
    ("4B, full", [24, 24], "--lean-state"),
    ("4B, full", [24, 64], ""),
    ("4B, full", [64], "--lean-state"),
]
ROWS, ROWS_AN_UPDATE = 1000, 8


def main() -> None:
    print("| Job | Macs, GB | Flags | Stock, GB | Choice | Its peaks, GB | Time | Writes |")
    print("|---" * 8 + "|")
    for job, macs, flags in CASES:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(JOBS[job][0]))
            words = f"{JOBS[job][1]} {flags} --num-layers -1 --grad-checkpoint --model {folder}"
            words += f" --ranks {len(macs)} --batch-size {len(macs)} --iters {ROWS // len(macs)}"
            words += f" --grad-accumulation-steps {ROWS_AN_UPDATE // len(macs)} --val-batches 0"
            args = plan.parse(words.split())
            planner = Planner(args, [int(0.75 * size * 2**30) for size in macs], args.free)
            choice = planner.choose()
            stock, run = planner.peak(planner.given(0)), whole_run(planner, choice)
        set_up = choice.set_up
        how = f"stage {set_up.stage}, offload {set_up.offload}, shares {set_up.shares}"
        how += f", folds of {set_up.fold}, {choice.kept_units} units kept"
        peaks = " and ".join(f"{peak / 1e9:.1f}" for peak in choice.peaks)
        cells = [job, macs, flags, f"{stock.total / 1e9:.1f}", how, peaks]
        cells += [duration(run.seconds), size_text(run.written)]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
