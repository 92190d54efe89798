"""What fits on which Macs and how long it takes, by the planner.

    scripts/standin python -m examples.benchmarks.fits

All blocks train on 1,000 rows of 2,048 tokens, eight to an update, at 4.5 TFLOP/s over Gigabit. MLX
is taken to have three quarters of each Mac's memory.
"""

import json
import tempfile
from pathlib import Path

from sharded_lm import plan
from sharded_lm.planning.planner import Planner
from sharded_lm.planning.text import duration
from sharded_lm.planning.whole_run import whole_run
from sharded_optim.integration import size_text

COMMON = {"rms_norm_eps": 1e-6, "num_key_value_heads": 8, "torch_dtype": "bfloat16"}
COMMON |= {"max_position_embeddings": 40960, "rope_theta": 1e6, "head_dim": 128}
QWEN3_4B = {"model_type": "qwen3", "hidden_size": 2560, "intermediate_size": 9728}
QWEN3_4B |= {"num_hidden_layers": 36, "num_attention_heads": 32, "vocab_size": 151936}
QWEN3_4B |= {"tie_word_embeddings": True}
LLAMA_70B = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672}
LLAMA_70B |= {"num_hidden_layers": 80, "num_attention_heads": 64, "vocab_size": 128256}
LLAMA_70B |= {"tie_word_embeddings": False, "quantization": {"group_size": 64, "bits": 4}}
JOBS = {"4B, full": (QWEN3_4B, "--fine-tune-type full"), "70B, QLoRA": (LLAMA_70B, "")}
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
            Path(folder, "config.json").write_text(json.dumps(COMMON | JOBS[job][0]))
            words = f"{JOBS[job][1]} {flags} --num-layers -1 --grad-checkpoint --model {folder}"
            words += f" --ranks {len(macs)} --batch-size {len(macs)} --iters {ROWS // len(macs)}"
            words += f" --grad-accumulation-steps {ROWS_AN_UPDATE // len(macs)} --val-batches 0"
            args = plan.parse(words.split())
            planner = Planner(args, [int(0.75 * size * 2**30) for size in macs], args.free)
            choice = planner.choose(args, planner.stages(args))
            stock, run = planner.peak(args, 0), whole_run(planner, args, args, choice)
        how = f"stage {choice.stage}, offload {choice.offload}, shares {choice.shares}"
        how += f", folds of {choice.fold}, {choice.kept_units} units kept"
        peaks = " and ".join(f"{peak / 1e9:.1f}" for peak in choice.peaks)
        cells = [job, macs, flags, f"{stock.total / 1e9:.1f}", how, peaks]
        cells += [duration(run.seconds), size_text(run.written)]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
