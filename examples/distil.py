"""Distillation: a model that has lost every other block learns from the whole one.

python examples/distil.py
mlx.launch -n 2 -- python examples/distil.py
"""

import argparse
import json
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from mlx_lm import load

import sharded_lm
import sharded_optim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--learning-rate", type=float, default=1e-4)
parser.add_argument("--output", type=Path, default=Path("out/student.safetensors"))
args = parser.parse_args()
world = mx.distributed.init()

teacher = sharded_optim.shard(load(args.model, lazy=True)[0], offload="frozen")
student, tokenizer = load(args.model, lazy=True)
student.model.layers = student.model.layers[::2]
student.train()
optimizer = sharded_optim.ShardedOptimizer(optim.AdamW(args.learning_rate), student, stage=3)


def distillation_loss(tokens: mx.array) -> mx.array:
    return sharded_lm.token_kl(teacher, student, tokens).mean()


lines = Path(__file__).with_name("data").joinpath("train.jsonl").read_text().splitlines()
for step in range(args.steps):
    text = json.loads(lines[(step * world.size() + world.rank()) % len(lines)])["text"]
    tokens = mx.array([tokenizer.encode(text)])
    loss, gradients = nn.value_and_grad(student, distillation_loss)(tokens)
    optimizer.update(student, gradients)
    mx.eval(loss, student.state, optimizer.state)
    if world.rank() == 0:
        print(f"step {step + 1}: loss {loss.item():.4f}", flush=True)

optimizer.save_trainable_weights(args.output)
if world.rank() == 0:
    print(f"saved {args.output}, for a model of {len(student.layers)} blocks")
