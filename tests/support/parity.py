"""Training runs with the plain and the sharded optimizer, and comparing them."""

from dataclasses import dataclass, field
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
from mlx.utils import tree_map

from sharded_optim import ShardedOptimizer
from tests.support import models

# A GPU sums in an order that changes from run to run. This factor has not been tried on one.
SLACK = 1 if mx.default_device() == mx.cpu else 10
OPTIMIZERS = {
    "sgd": lambda: optim.SGD(0.05, momentum=0.9),
    "adamw": lambda: optim.AdamW(optim.cosine_decay(3e-3, 20), eps=1e-6),
}


@dataclass
class Run:
    start: dict
    weights: dict
    losses: list
    files: dict = field(default_factory=dict)
    optimizer: object = None


def assert_same_weights(got, want, start, tolerance=1e-3):
    """Each tensor within `tolerance` of the distance that training moved it."""
    tolerance = tolerance if SLACK == 1 else max(SLACK * tolerance, 1e-4)
    assert got.keys() == want.keys()
    assert any(np.any(want[name] != start[name]) for name in want), "training moved nothing"
    for name, value in want.items():
        assert got[name].shape == value.shape, name
        moved, error = np.linalg.norm(value - start[name]), np.linalg.norm(got[name] - value)
        assert error <= tolerance * moved, f"{name}: off by {error:.3g}, moved {moved:.3g}"


def assert_same_run(got, want, tolerance=1e-3):
    np.testing.assert_allclose(got.losses, want.losses, rtol=SLACK * tolerance / 10)
    assert_same_weights(got.weights, want.weights, want.start, tolerance)
    assert got.files.keys() == want.files.keys()
    for name, (dtypes, weights) in want.files.items():
        assert got.files[name][0] == dtypes
        assert_same_weights(got.files[name][1], weights, want.start, tolerance)


def wrap(optimizer, model, stage, **keywords):
    """Stage 0 is the reference: the plain optimizer."""
    return ShardedOptimizer(optimizer, model, stage=stage, **keywords) if stage else optimizer


def whole_weights(model, optimizer):
    if not isinstance(optimizer, ShardedOptimizer):
        return models.weights_of(model)
    with optimizer.gathered():
        return models.weights_of(model)


def read_files(folder):
    files = {path.name: mx.load(str(path)) for path in Path(folder).glob("*.safetensors")}
    return {
        name: (
            {key: str(value.dtype) for key, value in tensors.items()},
            {key: models.as_numpy(value) for key, value in tensors.items()},
        )
        for name, tensors in files.items()
    }


class Losses:
    def __init__(self):
        self.values = []

    def on_train_loss_report(self, info):
        self.values.append(info["train_loss"])

    def on_val_loss_report(self, info):
        self.values.append(info["val_loss"])


def trainer_run(model, optimizer, stage, folder, *, train=None, keywords=None, data=None, **args):
    """On every rank: mlx-lm's trainer, with validation and a periodic save."""
    from mlx_lm.tuner import trainer

    group = mx.distributed.init()
    folder = Path(folder) / f"rank{group.rank()}"
    folder.mkdir(parents=True, exist_ok=True)
    start = models.weights_of(model)
    optimizer = wrap(optimizer, model, stage, **keywords or {})
    defaults = {"batch_size": group.size(), "iters": 4, "val_batches": 1, "steps_per_report": 1}
    defaults |= {"steps_per_eval": 3, "steps_per_save": 2}
    args = trainer.TrainingArgs(adapter_file=folder / "adapters.safetensors", **defaults | args)
    np.random.seed(0)
    mx.random.seed(1)
    losses = Losses()
    data = data or models.rows()
    (train or trainer.train)(model, optimizer, data, data[:9], args, training_callback=losses)
    weights = whole_weights(model, optimizer)
    return Run(start, weights, losses.values, read_files(folder), optimizer)


def loop_run(
    model,
    optimizer,
    stage,
    *,
    steps=3,
    micro=1,
    loss=models.net_loss,
    batch=models.net_batch,
    treat=lambda gradients: gradients,
    average=True,
    **keywords,
):
    """On every rank: a hand-written eager loop. `treat` sees the averaged gradients."""
    rank, start = mx.distributed.init().rank(), models.weights_of(model)
    optimizer = wrap(optimizer, model, stage, **keywords)
    value_and_grad, losses = nn.value_and_grad(model, loss), []
    for step in range(steps):
        total = None
        for part in range(micro):
            value, gradients = value_and_grad(model, *batch(step * micro + part, rank))
            total = gradients if total is None else tree_map(mx.add, total, gradients)
            losses.append(value.item())
        total = nn.average_gradients(total) if average else total
        optimizer.update(model, treat(tree_map(lambda g: g / micro, total)))
        mx.eval(model.state, optimizer.state)
    return Run(start, whole_weights(model, optimizer), losses, optimizer=optimizer)
