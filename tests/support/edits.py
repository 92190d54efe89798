"""Loops that edit gradients and weights, and the verdict on each: right, refused or wrong."""

import contextlib
import re
import warnings

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
from mlx.utils import tree_map, tree_map_with_path

from tests.support import models
from tests.support.parity import assert_same_weights, whole_weights, wrap

STEPS = 3
NAMES_A_FIX = re.compile(r"gathered\(\)|apply_single|stage=1|optimizer\.state|MultiOptimizer")


class Words(nn.Module):
    def __init__(self, rows=20):
        super().__init__()
        mx.random.seed(0)
        self.embed = nn.Embedding(rows, 6)
        self.layers = [nn.Linear(6, 6) for _ in range(3)]

    def __call__(self, words):
        x = self.embed(words)
        for layer in self.layers:
            x = x + mx.tanh(layer(x))
        return x


def assigned(array, index, value=0.0):
    array[index] = value
    return array


def on_table(edit):
    return lambda tree, _: tree_map_with_path(lambda n, g: edit(g) if "embed" in n else g, tree)


def on_each(edit):
    return lambda tree, _: tree_map(edit, tree)


def with_weights(edit):
    return lambda tree, model: tree_map(edit, tree, model.trainable_parameters())


def trust_ratio(g, p):
    ratio = mx.linalg.norm(p) / (mx.linalg.norm(g) + 1e-6)
    return g * mx.where(mx.linalg.norm(p) > 0, 0.1 * ratio, 1.0)


def unless_overflowed(tree, _):
    tests = [mx.all(mx.isfinite(g)) for _, g in nn.utils.tree_flatten(tree)]
    return tree_map(lambda g: mx.where(mx.stack(tests).all(), g, mx.zeros_like(g)), tree)


# Each takes the gradients and the model. These must never be refused after averaging.
LINEAR = {
    "halve": on_each(lambda g: g / 2),
    "clip_grad_norm": lambda tree, _: optim.clip_grad_norm(tree, 0.05)[0],
    "own norm": on_each(lambda g: g / mx.maximum(1.0, 30 * mx.linalg.norm(g))),
    "own norm, by a power": on_each(lambda g: g / (1 + mx.sum(g**2) ** 0.5)),
    "own norm, by a product": on_each(lambda g: g / (1 + mx.inner(g.flatten(), g.flatten()))),
    "freeze the table": on_table(mx.zeros_like),
    "stack and mean": on_each(lambda g: mx.stack([g, 2 * g]).mean(axis=0)),
    "nan_to_num": on_each(mx.nan_to_num),
    "skip an overflow": unless_overflowed,
    "isnan or isinf": on_each(lambda g: g * ~(mx.isnan(g) | mx.isinf(g)).any()),
    "a finite largest entry": on_each(lambda g: g * mx.isfinite(mx.abs(g).max())),
    "squared magnitudes": on_each(lambda g: g / (1 + mx.sqrt((mx.abs(g) ** 2).sum()))),
}
# The check entries see these even after the loop has evaluated them.
VISIBLE = {
    "g[:16] = 0": on_table(lambda g: assigned(g, slice(16))),
    "g[0] = 0": on_table(lambda g: assigned(g, 0)),
    "g[16:] = 0": on_table(lambda g: assigned(g, slice(16, None))),
    "g[-1] = 0": on_each(lambda g: assigned(g, -1)),
    "g[rows] = 0": on_table(lambda g: assigned(g, mx.arange(3, len(g) * 4 // 5))),
    "a mask of rows": on_table(lambda g: g * (mx.arange(20) > 11)[:, None]),
    "each row's norm": on_table(lambda g: g / (1e-3 + mx.linalg.norm(g, axis=1, keepdims=True))),
    "a neighbour's": lambda tree, _: tree | {"layers": tree["layers"][::-1]},
    "sign": on_each(lambda g: 0.01 * mx.sign(g)),
    "centre": on_each(lambda g: g - g.mean()),
    "fill zeros": on_each(lambda g: mx.where(g == 0, 0.01, g)),
}
# Only the graph shows these.
HIDDEN = {
    "g[:, 3:] = 0": on_table(lambda g: assigned(g, (slice(None), slice(3, None)))),
    "g[:, :3] = 0": on_table(lambda g: assigned(g, (slice(None), slice(3)))),
    "g[:, columns] = 0": on_table(lambda g: assigned(g, (slice(None), mx.array([4, 5])))),
    "largest entry": on_each(lambda g: 0.1 * g / mx.abs(g).max()),
    "mean square": on_each(lambda g: 0.1 * g * mx.rsqrt(mx.square(g).mean() + 1e-9)),
    "squares over the size": on_each(lambda g: 0.1 * g * mx.rsqrt(g.square().sum() / g.size)),
    "norm over the size's root": on_each(lambda g: g / (1 + mx.linalg.norm(g) / g.size**0.5)),
    "sum of magnitudes": on_each(lambda g: g / (1 + mx.abs(g).sum())),
    "norm of a part": on_each(lambda g: g / (1 + mx.linalg.norm(g[:2]))),
    "largest row": on_each(
        lambda g: g / (1 + mx.linalg.norm(g, axis=-1).max()) if g.ndim > 1 else g
    ),
    "third norm": on_each(lambda g: g / (1 + mx.linalg.norm(g.flatten(), 3))),
    "count of zeros": on_each(lambda g: g / (1 + (g == 0).sum())),
    "large weights only": with_weights(lambda g, p: g * (mx.abs(p) > 0.1)),
    "trust ratio": with_weights(trust_ratio),
    "weight decay": with_weights(lambda g, p: g + 0.1 * p),
}
GRADIENTS = LINEAR | VISIBLE | HIDDEN


def rounded(model):
    model.update(tree_map(lambda p: mx.round(p, 1), model.trainable_parameters()))


def by_key(model):
    model.embed["weight"] = mx.clip(model.trainable_parameters()["embed"]["weight"], -0.1, 0.1)


WEIGHTS = {
    "clip": lambda model: model.apply(lambda p: mx.clip(p, -0.1, 0.1)),
    "round": rounded,
    "through bfloat16": lambda model: model.apply(lambda p: p.astype(mx.bfloat16).astype(p.dtype)),
    "shrink": lambda model: model.update(tree_map(lambda p: 0.9 * p, model.parameters())),
    "weight[0] = 0": lambda model: assigned(model.embed.weight, 0),
    "parameters()[0] = 0": lambda model: assigned(model.parameters()["embed"]["weight"], 0),
    "assign": lambda model: setattr(model.embed, "weight", 0.9 * model.embed.weight),
    "by key": by_key,
    "put back": lambda model: model.update(model.trainable_parameters()),
}
GRADIENT_PLACES = ("raw", "averaged")
WEIGHT_PLACES = ("in the loss", "before the update", "after the update", "between steps")


class EditedLoop:
    """`edits` are (place, function). "parameters" edits what `apply_gradients` is given."""

    def __init__(self, stage, edits=(), compiled=False, evaluates=False, rows=20):
        self.model, self.edits, self.evaluates, self.rows = Words(rows), edits, evaluates, rows
        self.start, self.history = models.weights_of(self.model), []
        self.optimizer = wrap(optim.SGD(0.5, momentum=0.9), self.model, stage)
        self.optimizer.init(self.model.trainable_parameters())
        self.state = state = [self.model.state, self.optimizer.state]
        self.update = mx.compile(self._update, state, state) if compiled else self._update

    def edit(self, place, *tree):
        for where, function in self.edits:
            if where == place:
                result = function(*tree, self.model)
                tree = (result,) if tree else ()
        if tree and self.evaluates:
            mx.eval(tree)
        return tree[0] if tree else None

    def loss(self, model, words):
        self.edit("in the loss")
        return mx.square(model(words) - 1).mean()

    def _update(self, words):
        # Taken before the pass, unless an edit means to change them on the way.
        early, parameters = (
            all(p in GRADIENT_PLACES for p, _ in self.edits),
            self.model.trainable_parameters(),
        )
        gradients = self.edit("raw", nn.value_and_grad(self.model, self.loss)(self.model, words)[1])
        gradients = self.edit("averaged", nn.average_gradients(gradients))
        self.edit("before the update")
        parameters = self.edit(
            "parameters", parameters if early else self.model.trainable_parameters()
        )
        self.model.update(self.optimizer.apply_gradients(gradients, parameters))
        self.edit("after the update")

    def run(self):
        for step in range(STEPS):
            rng = np.random.default_rng([step, mx.distributed.init().rank()])
            self.update(mx.array(rng.integers(self.rows, size=24)))
            mx.eval(self.state)
            self.edit("between steps")
        return whole_weights(self.model, self.optimizer)


def verdict(stage, edits, **keywords):
    """On every rank: "right" or "refused". Anything else fails an assertion."""
    want = EditedLoop(0, edits, **keywords).run()
    loop = EditedLoop(stage, edits, **keywords)
    try:
        with warnings.catch_warnings(action="error"):
            got = loop.run()
    except (ValueError, RuntimeError) as error:
        assert NAMES_A_FIX.search(str(error)), error
    else:
        assert_same_weights(got, want, loop.start)
        return "right"
    with contextlib.suppress(RuntimeError):
        loop.optimizer.skipped_steps  # noqa: B018  A loop with two faults is told of the second.
    # Nothing is lost: the weights are those of the updates that came before the refusal.
    got, updates = whole_weights(loop.model, loop.optimizer), loop.optimizer.step.item()
    assert updates <= 1
    if updates:
        first = EditedLoop(0, [edit for edit in edits if edit[0] not in WEIGHT_PLACES], **keywords)
        rng = np.random.default_rng([0, mx.distributed.init().rank()])
        first.update(mx.array(rng.integers(first.rows, size=24)))
        assert_same_weights(got, models.weights_of(first.model), loop.start)
    else:
        np.testing.assert_equal(got, loop.start)
    return "refused"
