"""The command's reference: one row at a time, the plain optimizer, and the mean over targets.

A row is its tokens, and for each of them whether it is a target.
"""

import json
from fnmatch import fnmatchcase
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map
from mlx_lm import load
from mlx_lm.tuner.trainer import default_loss

from sharded_lm.compat.trainer import set_up
from sharded_lm.inputs.options import parse
from tests.support.models import weights_of


def updates_of(rows, size, seed=0, count=None, epochs=None, start=0):
    """The rows of each update, for so many updates or epochs, from the place `start`."""
    total = int(np.ceil(epochs * len(rows))) if epochs else start + count * size
    order = []
    for epoch in range(total // len(rows) + 1):
        order += np.random.default_rng([seed, epoch]).permutation(len(rows)).tolist()
    order = order[start:total]
    return [[rows[i] for i in order[at : at + size]] for at in range(0, len(order), size)]


def loss(model, batch, lengths):
    """mlx-lm's loss, kept from taking the token after a row's end for a target."""
    return default_loss(model, batch, lengths - mx.array([0, 1]))


def _sum_of_losses(model, tokens, is_target):
    logits = model(mx.array([tokens[:-1]])).astype(mx.float32)
    each = nn.losses.cross_entropy(logits, mx.array([tokens[1:]]))
    return (each * mx.array([is_target[1:]])).sum()


def _targets(rows):
    return sum(sum(is_target[1:]) for _, is_target in rows)


def mean_loss(model, rows):
    model.eval()
    return sum(_sum_of_losses(model, *row).item() for row in rows) / _targets(rows)


def train(model, optimizer, updates):
    """Returns each update's loss."""
    model.train()
    losses = []
    for rows in filter(_targets, updates):
        count, mean, total = _targets(rows), 0.0, None
        for row in (row for row in rows if any(row[1][1:])):
            # Metal's fused attention has no gradient for 8 tokens or fewer.
            with mx.config.scoped_update(MLX_SDPA_VJP_FALLBACK=1):
                value, gradients = nn.value_and_grad(model, _sum_of_losses)(model, *row)
                gradients = tree_map(lambda g, count=count: g.astype(mx.float32) / count, gradients)
                total = gradients if total is None else tree_map(mx.add, total, gradients)
                mx.eval(total, value)
            mean += value.item() / count
        weights = model.trainable_parameters()
        optimizer.update(model, tree_map(lambda g, w: g.astype(w.dtype), total, weights))
        mx.eval(model.parameters(), optimizer.state)
        losses.append(mean)
    return losses


def from_offsets(dataset, limit=2048):
    """Rows, from the (tokens, offset) pairs that mlx-lm's trainer takes."""
    return [
        (list(tokens[:limit]), [place >= offset for place in range(len(tokens[:limit]))])
        for tokens, offset in dataset
    ]


def text_rows(model_folder, file, limit=2048):
    tokenizer = load(str(model_folder), lazy=True)[1]
    texts = [json.loads(line)["text"] for line in Path(file).read_text().splitlines()]
    return from_offsets([([*tokenizer.encode(t), tokenizer.eos_token_id], 0) for t in texts], limit)


def set_up_as(argv):
    """The options, and the model and plain optimizer that mlx-lm makes of them."""
    args = parse(argv)
    model = load(args.model)[0]
    optimizer = set_up(model, args, quiet=True)["optimizer"]
    # mlx-lm has no --trainable, so this does what its user would do in Python.
    for path, module in model.named_modules():
        for key, value in module.items():
            names = (f"{path}.{key}", path)
            named = any(fnmatchcase(name, p) for p in args.trainable or () for name in names)
            if named and isinstance(value, mx.array) and not key.startswith("_"):
                module.unfreeze(keys=key, recurse=False)
    return args, model, optimizer


def updates_for(args, rows, start=0):
    accumulation = args.grad_accumulation_steps
    size, count = args.batch_size * accumulation, args.iters // accumulation
    return updates_of(rows, size, args.seed, count, args.epochs, start)


def command(argv, rows=None):
    """The trainable weights before and after, and the losses. By default the data is text."""
    args, model, optimizer = set_up_as(argv)
    rows = rows or text_rows(args.model, Path(args.data, "train.jsonl"), args.max_seq_length)
    start = weights_of(model)
    losses = train(model, optimizer, updates_for(args, rows))
    return start, weights_of(model), losses
