"""Unsloth's MLX trainer on the job of `peers.py`. It runs in an environment of its own.

Arguments: a model's folder and a data folder. The adapters are mlx-lm's default ones.
"""

import json
import os
import sys
import time
from pathlib import Path

os.environ["UNSLOTH_ZOO_DISABLE_GPU_INIT"] = "1"

import mlx.core as mx
from mlx_lm import load
from mlx_lm.tuner.utils import linear_to_lora_layers
from unsloth_zoo.mlx.trainer import MLXTrainer, MLXTrainingConfig

BATCH = 4


def main(model_folder, data):
    model, tokenizer = load(model_folder)
    model.freeze()
    linear_to_lora_layers(model, 16, {"rank": 8, "scale": 20.0, "dropout": 0.0})
    rows = []
    for row in map(json.loads, Path(data, "train.jsonl").read_text().splitlines()):
        turns = zip(("user", "assistant"), (row["prompt"], row["completion"]))
        chat = [{"role": role, "content": content} for role, content in turns]
        rows.append({"text": tokenizer.apply_chat_template(chat, tokenize=False)})
    config = MLXTrainingConfig(
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=1,
        max_steps=len(rows) // BATCH,
        warmup_steps=0,
        learning_rate=1e-5,
        output_dir=str(Path(data, "unsloth")),
        compile=False,
        padding_free=True,
        gradient_checkpointing=False,
    )
    trainer = MLXTrainer(model=model, tokenizer=tokenizer, train_dataset=rows, args=config)
    began = time.perf_counter()
    trainer.train()
    print(f"measured: {json.dumps([time.perf_counter() - began, mx.get_peak_memory()])}")


if __name__ == "__main__":
    main(*sys.argv[1:])
