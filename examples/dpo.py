"""DPO in the textbook way, with LoRA, on one machine or several.

    python examples/dpo.py
    mlx.launch -n 2 -- python examples/dpo.py

The model learns to prefer each question's own answer to another question's.
"""

import argparse
import json
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from mlx_lm import load
from mlx_lm.tuner.utils import linear_to_lora_layers

import sharded_lm
import sharded_optim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--learning-rate", type=float, default=1e-4)
parser.add_argument("--output", type=Path, default=Path("out/dpo"))
args = parser.parse_args()
world = mx.distributed.init()
BETA, LORA = 0.1, {"rank": 8, "scale": 20.0, "dropout": 0.0}

model, tokenizer = load(args.model, lazy=True)
mx.random.seed(0)  # The same adapters on every rank.
model.freeze()
linear_to_lora_layers(model, -1, LORA)
model.train()
optimizer = sharded_optim.ShardedOptimizer(optim.AdamW(args.learning_rate), model, stage=3)
reference = sharded_optim.shard(load(args.model, lazy=True)[0], offload="frozen")


def answer_logprob(model: nn.Module, tokens: mx.array, start: int) -> mx.array:
    return sharded_lm.token_logprobs(model, tokens)[:, start - 1 :].sum(axis=1)


def dpo_loss(chosen: mx.array, rejected: mx.array, start: int) -> mx.array:
    ours = answer_logprob(model, chosen, start) - answer_logprob(model, rejected, start)
    theirs = answer_logprob(reference, chosen, start) - answer_logprob(reference, rejected, start)
    return -nn.log_sigmoid(BETA * (ours - theirs)).mean()


lines = Path(__file__).with_name("data").joinpath("train.jsonl").read_text().splitlines()
rows = [json.loads(line)["text"].split("\nA:") for line in lines]
pairs = []
for step in range(args.steps):
    number = step * world.size() + world.rank()
    question, good = rows[number % len(rows)]
    others = [answer for _, answer in rows if answer != good]
    bad = others[-1 - number % len(others)]
    prompt = tokenizer.encode(f"{question}\nA:")
    answers = (tokenizer.encode(answer, add_special_tokens=False) for answer in (good, bad))
    chosen, rejected = (mx.array([prompt + answer]) for answer in answers)
    pairs.append((chosen, rejected, len(prompt)))

for step, pair in enumerate(pairs):
    loss, gradients = nn.value_and_grad(model, dpo_loss)(*pair)
    optimizer.update(model, gradients)
    mx.eval(loss, model.state, optimizer.state)
    if world.rank() == 0:
        print(f"step {step + 1}: loss {loss.item():.4f}", flush=True)

afterwards = sum(dpo_loss(*pair).item() for pair in pairs) / len(pairs)
if world.rank() == 0:
    print(f"on those pairs again: loss {afterwards:.4f}")

optimizer.save_trainable_weights(args.output / "adapters.safetensors")
if world.rank() == 0:
    config = {"num_layers": -1, "lora_parameters": LORA}
    (args.output / "adapter_config.json").write_text(json.dumps(config))
    print(f"saved in {args.output}, for --adapter-path")
