"""What fits on which Macs, by the planner: all blocks, checkpointing, and rows of 2,048 tokens.

MLX is taken to have three quarters of each Mac's memory.
"""

import json
import tempfile
from pathlib import Path

from sharded_lm import plan
from sharded_lm.planning.planner import Planner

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
    ("4B, full", [16], "--offload all"),
    ("4B, full", [24, 24], "--lean-state"),
    ("4B, full", [24, 64], ""),
]


def main() -> None:
    print("| Job | Macs, GB | Flags | Stock | Least | Chosen | Its peaks |\n" + "|---" * 7 + "|")
    for job, macs, flags in CASES:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(COMMON | JOBS[job][0]))
            words = f"{JOBS[job][1]} {flags} --num-layers -1 --grad-checkpoint --model {folder}"
            args = plan.parse(f"{words} --ranks {len(macs)} --batch-size {len(macs)}".split())
            planner = Planner(args, [int(0.75 * size * 2**30) for size in macs], args.free)
            choice = planner.choose(args, planner.stages(args))
            stock, least = planner.peak(args, 0), planner.peak(planner.leanest(args), 3)
        how = f"stage {choice.stage}, offload {choice.offload}, shares {choice.shares}"
        how += f", {choice.kept_units} units kept"
        peaks = " and ".join(f"{peak / 1e9:.1f}" for peak in choice.peaks)
        sizes = f"{stock.total / 1e9:.1f} | {least.total / 1e9:.1f}"
        print(f"| {job} | {macs} | {flags} | {sizes} | {how} | {peaks} |", flush=True)


if __name__ == "__main__":
    main()
