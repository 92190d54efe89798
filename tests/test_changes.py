"""Changes made after wrapping, to the model or the optimizer's state, are followed or refused."""

import contextlib
import itertools
import warnings

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map, tree_map_with_path, tree_unflatten

from sharded_optim import ClusterError, ShardedOptimizer
from sharded_optim.testing import run_ranks
from tests.support import cluster, models
from tests.support.loops import Loop, add, assert_equal_on_fake_ranks, averaged
from tests.support.marks import slow
from tests.support.parity import assert_same_run, assert_same_weights, whole_weights

STAGES = pytest.mark.parametrize("stage", [1, 2, 3])


def sgd():
    return optim.SGD(0.05, momentum=0.9)


def pass_norms(stage):
    loop = Loop(sgd(), stage)
    trees = [averaged(loop.gradients(n, scale)) for n, scale in enumerate([1.0, 0.01, -3.0, 0.0])]
    sums = itertools.accumulate(trees, add)
    return [optim.clip_grad_norm(tree, 1.0)[1].item() for tree in (*trees, *sums)]


def each_pass_has_its_own_norm(stage, mode):
    want = pass_norms(0)
    # The check entries are 2**-20 of the sum's norm, which shows in a pass with no gradient.
    np.testing.assert_allclose(pass_norms(stage), want, rtol=1e-5, atol=2**-18 * max(want))


def zero_by_key(loop):
    state = loop.optimizer.state["blocks"][0]["layers"][1]["weight"]
    state["v"] = mx.zeros_like(state["v"])


def zero_by_walking(loop):
    def walk(node):
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            if key == "v":
                node[key] = mx.zeros_like(value)
            elif isinstance(value, dict | list):
                walk(value)

    walk(loop.optimizer.state)


def zeroed(state):
    return tree_map_with_path(lambda n, x: mx.zeros_like(x) if n.endswith(".v") else x, state)


def zero_by_assigning(loop):
    loop.optimizer.state = tree_map(
        lambda x: mx.zeros_like(x) if x.ndim else x, loop.optimizer.state
    )
    loop.optimizer.state["gain"]["v"] = mx.zeros(())


def zero_by_leaving_out(loop):
    loop.optimizer.state = {key: loop.optimizer.state[key] for key in ("step", "learning_rate")}


RESETS = {
    "by key": zero_by_key,
    "by walking": zero_by_walking,
    "by assigning": zero_by_assigning,
    "by leaving out": zero_by_leaving_out,
    "by updating": lambda loop: loop.optimizer.state.update(zeroed(loop.optimizer.state)),
}


def with_a_change(stage, change, mode="eager", optimizer=sgd):
    loop = Loop(optimizer(), stage, mode if stage else "eager")
    loop.step(0), loop.step(1)
    change(loop)
    loop.step(2)
    return loop.result()


@pytest.mark.parametrize("name", RESETS)
def test_a_reset_of_momentum_is_followed(name):
    assert_equal_on_fake_ranks(lambda stage: with_a_change(stage, RESETS[name]))
    with pytest.raises(AssertionError):
        assert_same_run(with_a_change(3, lambda _: None), with_a_change(0, RESETS[name]))


def a_reset_is_followed(stage, mode):
    assert_same_run(with_a_change(stage, zero_by_walking, mode), with_a_change(0, zero_by_walking))


@pytest.mark.parametrize(
    "edit",
    [
        lambda entry: entry.update(v=0.5 * entry["v"]),
        lambda entry: entry.update(v=mx.clip(entry["v"], -1, 1)),
        lambda entry: entry["v"].__setitem__(0, 0),
        lambda e: e.update(v=mx.where((mx.arange(len(e["v"])) < 5)[:, None], 0, e["v"])),
    ],
)
def test_another_edit_of_a_moment_is_refused_with_nothing_lost(edit):
    def change(loop):
        with pytest.raises(ValueError, match=r"mx\.zeros_like"):
            edit(loop.optimizer.state["first"]["weight"])

    assert_same_run(with_a_change(3, change), with_a_change(0, lambda _: None))


def test_a_copy_of_the_state_from_before_an_update_is_refused():
    loop = Loop(sgd(), 3)
    kept = tree_map(lambda x: x, loop.optimizer.state)
    loop.step(0)
    with pytest.raises(ValueError, match="save_checkpoint"):
        loop.optimizer.state = kept


def test_a_sharded_optimizers_flattened_state_does_not_pass_for_a_plain_one():
    loop = Loop(sgd(), 3)
    saved = tree_unflatten([(k, mx.array(v)) for k, v in tree_flatten(loop.optimizer.state)])
    with pytest.raises(ValueError, match="save_checkpoint"):
        loop.optimizer.state = saved


OPTIMIZERS = {
    "adam": lambda: optim.Adam(optim.cosine_decay(0.01, 5), bias_correction=True),
    "adafactor": lambda: optim.Adafactor(0.01),
    "multi": lambda: optim.MultiOptimizer([optim.Muon(0.01), sgd()], [lambda _, p: p.ndim == 2]),
}


def from_a_plain_state(stage, make, when="before"):
    plain = Loop(make(), 0)
    plain.step(0), plain.step(1)
    optimizer, saved = make(), tree_unflatten(tree_flatten(plain.optimizer.state))
    if when == "restarted":
        for inner in saved.get("states", [saved]):
            inner["step"] = mx.array(0, mx.uint64)
    if when != "after":
        optimizer.state = saved
    loop = Loop(optimizer, stage, model=plain.model)
    if when == "after":
        loop.optimizer.state = saved
    loop.step(2)
    return loop.result()


@pytest.mark.parametrize("when", ["before", "after", "restarted"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_plain_optimizers_state_is_taken_over(name, when):
    assert_equal_on_fake_ranks(lambda s: from_a_plain_state(s, OPTIMIZERS[name], when), 2, (1, 3))


def a_plain_state_is_taken_over(stage, mode):
    assert_same_run(from_a_plain_state(stage, sgd), from_a_plain_state(0, sgd))


def a_cast_is_followed(stage, mode):
    def run(stage):
        model = models.Net()
        model.first.set_dtype(mx.bfloat16)
        loop = Loop(optim.SGD(0.05, momentum=0.9), stage, mode if stage else "eager", model)
        loop.step(0, scale=0.0)
        with loop.optimizer.gathered() if stage else contextlib.nullcontext():
            model.first.set_dtype(mx.float32)
        if not stage:
            loop.optimizer.state["first"] = {k: {"v": mx.zeros(1)} for k in model.first}
        loop.step(1), loop.step(2)
        return loop.result()

    assert_same_run(run(stage), run(0))
    loop = Loop(sgd(), stage, mode)
    loop.step(0)
    with loop.optimizer.gathered():
        loop.model.set_dtype(mx.bfloat16)
    loop.step(1)
    with loop.optimizer.gathered():
        assert {p.dtype for _, p in tree_flatten(loop.model.parameters())} == {mx.bfloat16}


def test_a_cast_keeps_the_moments_and_the_other_masters():
    def cast(loop):
        with loop.optimizer.gathered():
            loop.model.set_dtype(mx.float32)
            loop.model.first.bias = loop.model.first.bias.astype(mx.bfloat16)

    def rounded(loop):
        with loop.optimizer.gathered():
            loop.model.first.bias = loop.model.first.bias.astype(mx.bfloat16).astype(mx.float32)

    got, want = (run_ranks(2, lambda _, c=c: with_a_change(3, c))[0] for c in (cast, rounded))
    got.weights["first.bias"] = want.weights["first.bias"]
    assert_same_weights(got.weights, want.weights, want.start)


def test_a_cast_on_one_rank_is_refused_and_undone():
    def rank(group):
        loop = Loop(sgd(), 3)
        with pytest.raises(ClusterError, match="differ in the dtype"), loop.optimizer.gathered():
            if group.rank() == 0:
                loop.model.set_dtype(mx.bfloat16)
        np.testing.assert_equal(whole_weights(loop.model, loop.optimizer), loop.start)

    run_ranks(2, rank)


def tie(model):
    model.blocks[1] = model.blocks[0]


def swap(model):
    model.blocks.reverse()


def moved_modules_are_refused(stage, mode):
    for move, first_step in itertools.product((tie, swap), (0, 1)):
        if (stage, mode, first_step) == (1, "compiled", 1):
            continue  # The model's weights are the step's inputs there, as without sharding.
        loop = Loop(sgd(), stage, mode)
        blocks = list(loop.model.blocks)
        for step in range(first_step):
            loop.step(step)
        move(loop.model)
        with pytest.raises(ValueError, match=r"moved or tied.*unshard"):
            loop.step(first_step)
        loop.model.blocks[:] = blocks
        assert all(np.isfinite(w).all() for w in whole_weights(loop.model, loop.optimizer).values())


@STAGES
def test_a_cast_outside_gathered_is_refused(stage):
    loop = Loop(sgd(), stage)
    with pytest.raises(ValueError, match=r"gathered\(\)"):
        loop.model.set_dtype(mx.bfloat16)
        loop.step(0)


def the_models_state_alone_works_or_is_named(stage, mode):
    def run(stage):
        loop = Loop(optim.SGD(0.05), stage)
        loop._update = mx.compile(loop._update, loop.model.state, loop.model.state)
        if stage == 1:
            with pytest.raises(RuntimeError, match=r"\[model\.state, optimizer\.state\]"):
                loop.step(0)
            np.testing.assert_equal(whole_weights(loop.model, loop.optimizer), loop.start)
            loop = Loop(optim.SGD(0.05), 0)
        loop.state = loop.model.state
        loop.step(0), loop.step(1)
        return loop.result()

    assert_same_run(run(stage), run(0))


def a_running_average_is_refused_by_name(stage, mode):
    if stage > 1:
        loop = Loop(sgd(), stage, mode)
        kept = loop.model.parameters()
        loop.step(0)
        with pytest.raises(ValueError, match=r"no values.*gathered\(\)"):
            tree_map(lambda a, p: 0.9 * a + 0.1 * p, models.Net().parameters(), kept)
        with pytest.raises(ValueError, match=r"until the next update.*gathered\(\)"):
            loop.model.update(kept)
        with pytest.raises(ValueError, match="only placeholders"), loop.optimizer.gathered():
            loop.model.update(kept)


def a_penalty_over_the_parameters_works(stage, mode):
    def run(stage):
        loop = Loop(sgd(), stage, mode)

        def loss(x, y, _):
            penalty = sum(mx.square(p).sum() for _, p in tree_flatten(loop.model.parameters()))
            return (value := models.net_loss(loop.model, x, y) + 0.1 * penalty), value

        loop.value_and_grad = nn.value_and_grad(loop.model, loss)
        loop.step(0), loop.step(1)
        return loop.result()

    assert_same_run(run(stage), run(0))


def two_optimizers_are_pointed_to_one(stage, mode):
    loop = Loop(sgd(), stage)
    with pytest.raises(ValueError, match="MultiOptimizer"):
        ShardedOptimizer(sgd(), loop.model, stage=stage)
    with pytest.raises(ValueError, match="MultiOptimizer"):
        loop.apply({"first": loop.gradients(0)["first"]})


CHECKS = (
    each_pass_has_its_own_norm,
    a_reset_is_followed,
    a_plain_state_is_taken_over,
    a_cast_is_followed,
    moved_modules_are_refused,
    the_models_state_alone_works_or_is_named,
    a_running_average_is_refused_by_name,
    a_penalty_over_the_parameters_works,
    two_optimizers_are_pointed_to_one,
)


def on_a_real_rank(mode):
    cases = {f"{c.__name__}, stage {s}": (c, s) for c in CHECKS for s in (1, 2, 3)}
    return cluster.verdicts(cases, lambda _, case: case[0](case[1], mode))


@pytest.mark.long
@pytest.mark.parametrize("mode", [slow("eager"), "compiled"])
def test_on_real_ranks(mode, tmp_path):
    for results in cluster.launch(2, on_a_real_rank, tmp_path, mode):
        assert len(results) == 3 * len(CHECKS)
        assert {name: why for name, why in results.items() if why} == {}


@pytest.mark.parametrize("kind", ["all", "lora"])
@pytest.mark.parametrize("same", [True, False])
def test_identical_gradients_are_warned_of_once(kind, same, recwarn):
    def rank(group):
        model = models.tuned(models.llama(layers=1), kind)
        optimizer = ShardedOptimizer(sgd(), model)
        words = mx.array([[1, 2, 3 if same else 4 + group.rank()]])
        for _ in range(3):
            optimizer.update(model, nn.value_and_grad(model, lambda: model(words).mean())()[1])

    warnings.simplefilter("always")
    run_ranks(2, rank)
    assert sum("identical gradients" in str(warning.message) for warning in recwarn) == 2 * same
