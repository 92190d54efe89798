"""Wrapping: precision, and bad input that must leave the model as it was."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map

from sharded_optim import ClusterError, ShardedOptimizer
from sharded_optim.distributed.collectives import Collectives
from sharded_optim.layout import pieces
from sharded_optim.testing import rehearse, run_ranks
from tests.support import cluster, models
from tests.support.marks import slow
from tests.support.models import Net, net_batch, net_loss, weights_of
from tests.support.parity import OPTIMIZERS, assert_same_run, assert_same_weights, loop_run, wrap

STAGES = pytest.mark.parametrize("stage", [1, 2, 3])


@STAGES
@pytest.mark.parametrize("ranks", [2, 3, slow(7)])
def test_any_shape_shards_on_any_number_of_ranks(stage, ranks):
    want, got = (
        run_ranks(ranks, lambda _, s=s: loop_run(Net(), OPTIMIZERS["sgd"](), s, micro=2, steps=2))
        for s in (0, stage)
    )
    assert_same_run(got[-1], want[-1])


@STAGES
def test_a_tensor_above_the_message_cap_goes_in_pieces(stage, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 48)
    want = run_ranks(3, lambda _: loop_run(Net(), OPTIMIZERS["adamw"](), 0))
    got = run_ranks(3, lambda _: loop_run(Net(), OPTIMIZERS["adamw"](), stage))
    assert_same_run(got[0], want[0])
    cut = [p for b in got[0].optimizer._sharding.plan.buckets for p in b.layout.pieces]
    assert max(piece.size for piece in cut) <= 48 < 13 * 13


class WithMasters(optim.Optimizer):
    """The reference for mixed precision: a plain optimizer over whole float32 copies."""

    def __init__(self, inner, model):
        super().__init__()
        self.inner = inner
        self.masters = tree_map(lambda p: p.astype(mx.float32), model.trainable_parameters())

    def apply_gradients(self, gradients, _):
        gradients = tree_map(lambda g: g.astype(mx.float32), gradients)
        self.masters = self.inner.apply_gradients(gradients, self.masters)
        return tree_map(lambda p: p.astype(mx.bfloat16), self.masters)


def half_run(optimizer, stage, masters=False, dtype=mx.bfloat16, **keywords):
    def batch(step, rank):
        return [array.astype(mx.bfloat16) for array in net_batch(step, rank)]

    def rank(_):
        model = Net()
        model.set_dtype(mx.bfloat16)
        inner = WithMasters(optimizer(), model) if masters else optimizer()
        model.set_dtype(dtype)
        return loop_run(model, inner, stage, steps=8, batch=batch, **keywords)

    return run_ranks(2, rank)[0]


def assert_within_rounding(got, want):
    """One step of bfloat16 at most, and in hardly any element."""
    for name, value in want.weights.items():
        rounded = models.as_numpy(mx.array(got.weights[name]).astype(mx.bfloat16))
        np.testing.assert_allclose(rounded, value, rtol=2**-7, err_msg=name)
        assert np.mean(rounded != value) <= 0.02, name


SMALL_STEPS = {"sgd": lambda: optim.SGD(2e-3, momentum=0.9), "adamw": lambda: optim.AdamW(2e-4)}


@STAGES
@pytest.mark.parametrize("name", SMALL_STEPS)
def test_bfloat16_equals_a_plain_loop_with_float32_masters(stage, name):
    want = half_run(SMALL_STEPS[name], 0, masters=True)
    assert_within_rounding(half_run(SMALL_STEPS[name], stage), want)
    with pytest.raises(AssertionError):  # Steps this small are lost without masters.
        assert_within_rounding(half_run(SMALL_STEPS[name], 0), want)


@STAGES
@pytest.mark.parametrize("name", SMALL_STEPS)
def test_without_masters_it_is_stocks_arithmetic(stage, name):
    got = half_run(SMALL_STEPS[name], stage, master_dtype="model")
    assert_same_weights(got.weights, half_run(SMALL_STEPS[name], 0).weights, got.start, 0)


@pytest.mark.parametrize("stage", [2, 3])
def test_compute_dtype_runs_a_float32_model_in_bfloat16(stage):
    got = half_run(SMALL_STEPS["sgd"], stage, dtype=mx.float32, compute_dtype=mx.bfloat16)
    want = half_run(SMALL_STEPS["sgd"], 0, masters=True)
    assert got.losses == want.losses
    assert_within_rounding(got, want)
    assert np.any(got.weights["head"] != want.weights["head"]), "the weights lost their low bits"


@pytest.mark.parametrize(("reduce_dtype", "total"), [(None, 256), (mx.float32, 257)])
def test_reduce_dtype_is_what_ranks_sum_in(reduce_dtype, total):
    def rank(group):
        model = nn.Linear(1, 1, bias=False)
        model.set_dtype(mx.bfloat16)
        optimizer = ShardedOptimizer(optim.SGD(1.0), model, reduce_dtype=reduce_dtype)
        x = mx.array([[256 if group.rank() else 1]], mx.bfloat16)
        optimizer.update(model, nn.value_and_grad(model, lambda: model(x).sum())()[1])
        return optimizer.grad_norm.item()

    assert run_ranks(2, rank) == pytest.approx([total / 2] * 2)


def stepped():
    optimizer = optim.SGD(0.1)
    optimizer.apply_gradients({"w": mx.ones(1)}, {"w": mx.ones(1)})
    return optimizer


def assert_untouched(model):
    assert type(model) is Net and type(model.first) is nn.Linear
    assert list(model) == list(Net())
    for (_, got), (_, want) in zip(*(tree_flatten(m.parameters()) for m in (model, Net()))):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"stage": 4}, "stage must be 1, 2, 3 or 'auto', not 4"),
        ({"stage": 0}, "use the plain optimizer"),
        ({"stage": True}, "stage must be"),
        ({"master_dtype": None}, "mx.float32 or 'model'"),
        ({"compute_dtype": "bf16"}, "compute_dtype must be"),
        ({"compute_dtype": mx.bfloat16, "stage": 1}, "needs stage 2 or 3"),
        ({"reduce_dtype": mx.float16}, "would underflow"),
        ({"max_grad_norm": -1}, "max_grad_norm must be"),
        ({"timeout": 0}, "timeout must be"),
        ({"units": ["nowhere"]}, "not a module of the model"),
        ({"memory_budget": 10}, "budget"),
        ({"optimizer": stepped}, "already stepped"),
        ({"freeze": True}, "no trainable parameters"),
    ],
)
def test_bad_input_is_named_and_leaves_the_model_as_it_was(keywords, message):
    def rank(_):
        model, options = Net(), dict(keywords)
        optimizer = options.pop("optimizer", OPTIMIZERS["sgd"])()
        if options.pop("freeze", False):
            model.freeze()
        with pytest.raises(ValueError, match=message):
            ShardedOptimizer(optimizer, model, **options)
        assert_untouched(model)

    run_ranks(2, rank)


def test_bad_input_on_one_rank_is_an_error_on_all():
    def rank(group):
        model = Net()
        with pytest.raises((ValueError, ClusterError), match="stage must be") as caught:
            ShardedOptimizer(optim.SGD(0.1), model, stage=9 if group.rank() else 3)
        assert_untouched(model)
        return caught.type

    assert run_ranks(2, rank) == [ClusterError, ValueError]


@STAGES
def test_a_model_is_wrapped_once_until_it_is_unsharded(stage):
    model, inner = Net(), optim.SGD(0.1)
    optimizer = ShardedOptimizer(inner, model, stage=stage)
    for part in (model, model.first):
        with pytest.raises(ValueError, match=r"already wrapped.*unshard"):
            ShardedOptimizer(optim.SGD(0.1), part)
    for wrapped in (optimizer, inner):
        with pytest.raises(ValueError, match="already wrapped"):
            ShardedOptimizer(wrapped, Net())
    optimizer.unshard()
    assert_untouched(model)
    with pytest.raises(RuntimeError, match="cannot follow unshard"):
        optimizer.update(model, {})
    assert ShardedOptimizer(optim.SGD(0.1), model).stage == 3


@STAGES
@pytest.mark.parametrize("change", ["freeze", "add", "replace"])
def test_a_change_after_wrapping_is_refused_with_nothing_lost(stage, change):
    model = Net()
    start, optimizer = weights_of(model), ShardedOptimizer(optim.SGD(0.1), model, stage=stage)
    if change == "freeze":
        model.first.freeze()
    else:
        setattr(model, "extra" if change == "add" else "first", nn.Linear(5, 13))
    with pytest.raises(ValueError, match=r"(first|extra)\.bias.* after the optimizer was wrapped"):
        optimizer.state  # noqa: B018
    with pytest.raises(ValueError, match="after the optimizer was wrapped"):
        optimizer.update(model, nn.value_and_grad(model, net_loss)(model, *net_batch(0, 0))[1])
    optimizer.unshard()
    np.testing.assert_array_equal(model.head, start["head"])


def test_state_from_an_earlier_init_is_not_kept_whole():
    def rank(_):
        model, inner = Net(), optim.Adam(0.1)
        inner.init(model.trainable_parameters())
        return max(a.size for _, a in tree_flatten(ShardedOptimizer(inner, model).state))

    assert max(run_ranks(4, rank)) < 13 * 13


def test_settings_are_the_wrapped_optimizers():
    inner = optim.AdamW(0.1, weight_decay=0.5)
    optimizer = ShardedOptimizer(inner, Net())
    optimizer.weight_decay /= 2
    assert inner.weight_decay == 0.25


def test_gradients_wider_than_the_model_are_not_rounded():
    model = nn.Linear(1, 1, bias=False)
    model.set_dtype(mx.float16)
    with pytest.warns(RuntimeWarning, match="float16"):
        optimizer = ShardedOptimizer(optim.SGD(1.0), model, stage=1)
    optimizer.update(model, {"weight": mx.array([[1e-9]])})
    assert optimizer.grad_norm.item() == pytest.approx(1e-9, abs=1e-14)


def test_apply_gradients_starts_from_the_parameters_given():
    model = nn.Linear(1, 1, bias=False)
    optimizer = ShardedOptimizer(optim.SGD(1.0), model, stage=1)
    new = optimizer.apply_gradients({"weight": mx.array([[2.0]])}, {"weight": mx.array([[7.0]])})
    assert new["weight"].item() == 5
    with pytest.raises(ValueError, match="not the wrapped model's"):
        ShardedOptimizer(optim.SGD(1.0), Net()).apply_gradients({}, Net().parameters())


def sparse_gradient_after_an_unrelated_all_sum():
    def weights(stage):
        mx.random.seed(0)
        model, rank = nn.Embedding(8, 32), mx.distributed.init().rank()
        optimizer = wrap(optim.SGD(0.1), model, stage)

        def loss():
            count = mx.distributed.all_sum(mx.array(1.0))
            return mx.square(model(mx.array([3 + rank]))).sum() / count

        gradients = nn.value_and_grad(model, loss)()[1]
        optimizer.update(model, gradients if stage else nn.average_gradients(gradients))
        return weights_of(model)["weight"]

    np.testing.assert_allclose(weights(1), weights(0), rtol=1e-6)


def test_an_all_sum_in_the_loss_is_not_taken_for_averaging(tmp_path):
    cluster.launch(2, sparse_gradient_after_an_unrelated_all_sum, tmp_path)


@pytest.mark.parametrize("overlapping", [(0, 1, 2), (0,)])
def test_overlapped_transfers_change_nothing_even_if_only_some_ranks_can(overlapping, monkeypatch):
    overlaps = property(lambda self: self.may_overlap and self.rank in overlapping)
    monkeypatch.setattr(Collectives, "overlaps", overlaps)
    want, got = (
        run_ranks(3, lambda _, s=s: loop_run(Net(), OPTIMIZERS["sgd"](), s, micro=2))
        for s in (0, 3)
    )
    assert_same_run(got[0], want[0])


def test_a_rehearsals_save_says_that_it_is_meaningless(tmp_path):
    with rehearse(2), pytest.warns(RuntimeWarning, match="meaningless"):
        ShardedOptimizer(optim.SGD(0.1), Net()).save_trainable_weights(tmp_path / "weights")


def test_a_model_larger_than_the_machine_is_refused_before_it_is_loaded():
    before = mx.get_active_memory()
    with pytest.raises(ValueError, match="Add machines"):
        ShardedOptimizer(
            optim.Adam(0.1), nn.Sequential(*(nn.Linear(2**15, 2**15) for _ in range(300)))
        )
    assert mx.get_active_memory() < before + 2**20
