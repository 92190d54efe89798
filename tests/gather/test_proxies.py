"""A sharded model looks like itself, and refuses what would lose its weights."""

import copy
import pickle

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.trainer import default_loss, grad_checkpoint

from sharded_optim import ShardedOptimizer
from sharded_optim.testing import run_ranks
from tests.support import models
from tests.support.models import Net
from tests.support.parity import assert_same_run, loop_run


def looks(model):
    modules = [(name, type(m).__name__, type(m).__module__) for name, m in model.named_modules()]
    trees = (model.parameters(), model.trainable_parameters())
    return repr(model), modules, [[name for name, _ in tree_flatten(tree)] for tree in trees]


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("kind", ["all", "qlora"])
def test_names_classes_and_repr_are_unchanged(kind, stage):
    model = models.tuned(models.llama(), kind)
    before, classes = looks(model), [type(module) for module in model.modules()]
    optimizer = ShardedOptimizer(optim.SGD(0.1), model, stage=stage)
    assert looks(model) == before
    assert all(map(isinstance, model.modules(), classes))
    optimizer.unshard()
    assert looks(model) == before
    assert [type(module) for module in model.modules()] == classes


def test_weight_read_on_every_rank_is_whole():
    def on_rank(_):
        model = Net()
        want = model.first.weight
        ShardedOptimizer(optim.SGD(0.1), model)
        return mx.array_equal(model.first.weight, want).item()

    assert run_ranks(3, on_rank) == [True] * 3


def other_weights():
    return tree_flatten(Net(seed=1).parameters())


USES = {
    "load_weights": lambda m, _: m.load_weights(other_weights()),
    "load_weights, not strict": lambda m, _: m.load_weights(other_weights(), strict=False),
    "a child's load_weights": lambda m, _: m.first.load_weights([("bias", mx.ones(13))], False),
    "update": lambda m, _: m.update(Net(seed=1).parameters()),
    "set_dtype": lambda m, _: m.set_dtype(mx.bfloat16),
    "apply": lambda m, _: m.apply(mx.zeros_like),
    "assignment": lambda m, _: setattr(m.first, "bias", mx.ones(13)),
    "assignment by key": lambda m, _: m.first.__setitem__("bias", mx.ones(13)),
    "save_weights": lambda m, folder: m.save_weights(str(folder / "model.safetensors")),
    "a child's save_weights": lambda m, folder: m.first.save_weights(str(folder / "first.npz")),
    "deepcopy": lambda m, _: copy.deepcopy(m),
    "a child's copy": lambda m, _: copy.copy(m.first),
    "pickle": lambda m, _: pickle.dumps(m),
}


@pytest.mark.parametrize("use", USES)
def test_use_is_refused_outside_gathered_and_works_inside(use, tmp_path):
    model = Net()
    start = models.weights_of(model)
    optimizer = ShardedOptimizer(optim.SGD(0.1), model)
    with pytest.raises((ValueError, RuntimeError), match=r"optimizer\.gathered\(\)"):
        USES[use](model, tmp_path)
    assert not list(tmp_path.iterdir())
    with optimizer.gathered():
        assert all((start[name] == now).all() for name, now in models.weights_of(model).items())
        USES[use](model, tmp_path)


def test_resident_adapters_can_be_loaded_at_any_time():
    model = models.tuned(models.llama(), "lora")
    ones = [(name, mx.ones_like(w)) for name, w in tree_flatten(model.trainable_parameters())]
    optimizer = ShardedOptimizer(optim.SGD(0.1), model)
    model.load_weights(ones, strict=False)
    with optimizer.gathered():
        assert all((weight == 1).all() for weight in models.weights_of(model).values())


def batch(step, rank):
    return mx.array([[1 + step, 2 + rank, 3, 4, 5]]), mx.array([[0, 5]])


@pytest.mark.parametrize("kind", [pytest.param("all", marks=pytest.mark.slow), "mixed", "lora"])
@pytest.mark.parametrize("patched", ["before wrapping", "after wrapping", "both"])
def test_grad_checkpoint_leaves_proxies_in_place(patched, kind):
    def train(stage):
        model = models.tuned(models.llama(layers=3), kind)
        own = type("Block", (type(model.layers[0]),), {})  # The patch is for good.
        for layer in model.layers:
            layer.__class__ = own
        if stage and patched != "after wrapping":
            grad_checkpoint(model.layers[0])
        shapes = []

        def batches(step, rank):
            if stage and step == 0 and patched != "before wrapping":
                grad_checkpoint(model.layers[0])
            shapes.append([weight.shape for _, weight in tree_flatten(model.parameters())])
            return batch(step, rank)

        def loss(*args):
            return default_loss(*args)[0]

        run = loop_run(model, optim.SGD(0.1), stage, steps=2, loss=loss, batch=batches)
        assert shapes[1:] == shapes[:-1]
        matrices = [shape for shape in shapes[0] if len(shape) > 1]  # Frozen vectors stay whole.
        assert all(shape[1] == 2 or shape == (1, 8) for shape in matrices) == (
            stage == 3 and kind != "lora"
        )
        return run

    want, got = (run_ranks(2, lambda _, s=stage: train(s))[0] for stage in (0, 3))
    assert_same_run(got, want)


def test_model_cannot_be_frozen_after_wrapping():
    model = Net()
    optimizer = ShardedOptimizer(optim.SGD(0.1), model)
    model.first.freeze()
    with pytest.raises(ValueError, match=r"first\.bias was frozen"):
        _, gradients = nn.value_and_grad(model, models.net_loss)(model, *models.net_batch(0, 0))
        optimizer.update(model, gradients)
