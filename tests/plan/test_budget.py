"""`stage="auto"`, `memory_budget`, and the traffic that `memory` predicts."""

import gc

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest

from sharded_optim import ShardedOptimizer
from sharded_optim.distributed.chain import Chain
from sharded_optim.integration import Estimate, wrap_as_planned
from sharded_optim.plan import memory
from sharded_optim.plan.options import with_defaults
from sharded_optim.testing import rehearse, run_ranks
from tests.support import models
from tests.support.marks import needs_standin


def loss(model, tokens):
    return nn.losses.cross_entropy(model(tokens), tokens).mean()


def stage_and_peak(budget):
    gc.collect()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    with rehearse(4):
        model = models.llama(layers=12, width=128, hidden=512)
        optimizer = ShardedOptimizer(optim.Adam(1e-5), model, stage="auto", memory_budget=budget)
        state = [model.state, optimizer.state]

        def step(tokens):
            gradients = nn.value_and_grad(model, loss)(model, tokens)[1]
            optimizer.update(model, nn.average_gradients(gradients))

        compiled = mx.compile(step, state, state)
        for _ in range(2):
            compiled(mx.zeros((1, 16), mx.int32))
            mx.eval(state)
    kept = memory.kept_units(optimizer._sharding.plan) if optimizer.stage == 3 else None
    return optimizer.stage, kept, mx.get_peak_memory() - before


def test_auto_escalates_and_stays_under_each_budget(capsys):
    budgets = [52e6, 44e6, 32e6, 26e6]
    stages, kept, peaks = zip(*map(stage_and_peak, budgets))
    assert stages == (1, 2, 3, 3)
    assert kept[2] > kept[3]
    assert all(peak <= budget for peak, budget in zip(peaks, budgets)), peaks
    assert "stage 2" in capsys.readouterr().out
    with pytest.raises(ValueError, match=r"the budget is 10\.00 MB"):
        stage_and_peak(10e6)


def test_auto_follows_the_smallest_machine_and_keeps_the_arithmetic():
    def stage(group, budgets, dtype=mx.float32):
        budget, model = budgets[group.rank()], models.llama(layers=8, dtype=dtype)
        return ShardedOptimizer(optim.Adam(1e-5), model, stage="auto", memory_budget=budget).stage

    assert run_ranks(2, lambda group: stage(group, [1e9, 1e9])) == [1, 1]
    assert run_ranks(2, lambda group: stage(group, [1e9, 1.3e6])) == [3, 3]
    assert run_ranks(2, lambda group: stage(group, [1e9, 1e9], mx.float16)) == [2, 2]


def test_a_planners_choice_keeps_just_those_units():
    with rehearse(4):
        estimate = Estimate(models.llama(), optim.Adam(1e-5), 4, with_defaults({}), 1)
        plan = ShardedOptimizer(optim.Adam(1e-5), models.llama())._sharding.plan
        block = sum(bucket.gathered_bytes for bucket in plan.units["model.layers.0"])
        memory.keep_units(estimate.plan, [2 * block])
        labels = [bucket.label for bucket in estimate.plan.buckets if bucket.kept]
        optimizer = wrap_as_planned(optim.Adam(1e-5), models.llama(), {}, labels)
    kept = [bucket for bucket in optimizer._sharding.plan.buckets if bucket.kept]
    assert block < sum(bucket.gathered_bytes for bucket in kept) <= 2 * block


@needs_standin
def test_a_budget_covers_the_cache_until_the_model_is_handed_back():
    def most_held(budget):
        """Each length leaves buffers of its own sizes in the cache."""
        mx.clear_cache()
        model, most = models.llama(layers=1, width=128), 0
        optimizer = ShardedOptimizer(optim.SGD(0.1), model, memory_budget=budget)
        for rows in range(10, 40, 3):
            gradients = nn.value_and_grad(model, loss)(model, mx.zeros((rows, 32), mx.int32))[1]
            optimizer.update(model, gradients)
            mx.eval(model.state, optimizer.state)
            most = max(most, mx.get_active_memory() + mx.get_cache_memory())
        optimizer.unshard()
        return most

    gc.collect()
    budget, usual = mx.get_active_memory() + 30 * 10**6, mx.get_memory_limit()
    assert most_held(budget) <= budget < most_held(None)
    assert mx.get_memory_limit() == usual


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(("kind", "tied"), [("all", True), ("all", False), ("mixed", True)])
def test_predicted_traffic_is_what_the_collectives_carry(stage, kind, tied, monkeypatch):
    carried = []

    def note(self, name, label, size, dtype):
        carried.append(size * dtype.size)

    with rehearse(4):
        model = models.tuned(models.llama(layers=5, width=64, vocab=512, tied=tied), kind)
        optimizer = ShardedOptimizer(optim.SGD(0.1), model, stage=stage)
        monkeypatch.setattr(Chain, "note", note)
        passes = [nn.value_and_grad(model, loss)(model, mx.zeros((1, 4), mx.int32)) for _ in "ab"]
        optimizer.update(model, nn.utils.tree_map(mx.add, passes[0][1], passes[1][1]))
    predicted = memory.bytes_sent(optimizer._sharding.plan, accumulation=2)
    assert predicted == pytest.approx(sum(carried) * 3 / 4, rel=0.02)
