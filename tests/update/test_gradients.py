"""What a trainer does to the gradients has its unsharded effect, or is caught."""

import math

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map, tree_map_with_path

from sharded_optim.gather.backward import squared_norm
from sharded_optim.plan.rules import STATE_KEY
from sharded_optim.state import status
from sharded_optim.state.placeholders import NormCode
from sharded_optim.testing import run_ranks
from tests.support import cluster, models
from tests.support.loops import Loop, add, assert_equal_on_fake_ranks, averaged, times
from tests.support.parity import assert_same_run

CAUGHT = r"not one factor per parameter.*stage=1"
SKIPPED = r"All ranks skipped .* \(1 so far\)"
LIMIT = 0.3


def sgd():
    return optim.SGD(0.05, momentum=0.9)


def rank():
    return mx.distributed.init().rank()


def clipped(gradients):
    return optim.clip_grad_norm(gradients, LIMIT)[0]


def by_value(gradients):
    return tree_map(lambda g: mx.clip(g, -0.02, 0.02), gradients)


def by_path(path, gradient):
    return gradient * {"first": 0.0, "head": -0.5, "gain": 30.0}.get(path.partition(".")[0], 1.0)


def each_by_norm(gradients):
    return tree_map(lambda g: g / mx.maximum(1.0, 10 * mx.sqrt(mx.square(g).sum())), gradients)


def noisy(gradients):
    return tree_map(lambda g: g + 1e-3 * mx.random.normal(g.shape, key=mx.random.key(0)), gradients)


def each(edit):
    return lambda a, b: tree_map(edit, averaged(a, b))


# Each takes the gradients of two micro-batches.
RIGHT = {
    "Sum or mean of micro-batches": lambda a, b: times(0.5, averaged(a, b)),
    "No average_gradients": add,
    "average_gradients on each micro-batch": lambda a, b: add(averaged(a), averaged(b)),
    "The trainer's clip_grad_norm": lambda a, b: clipped(averaged(a, b)),
    "A factor per parameter": lambda a, b: tree_map_with_path(by_path, averaged(a, b)),
    "A factor by ndim": lambda a, b: tree_map(lambda g: g * (1 + (g.ndim > 1)), averaged(a, b)),
    "Clipping each tensor by its norm": lambda a, b: each_by_norm(averaged(a, b)),
}
WRONG = {
    "Clipping by value": lambda a, b: by_value(averaged(a, b)),
    "Sign of the gradient": lambda a, b: tree_map(mx.sign, averaged(a, b)),
    "Added noise": lambda a, b: noisy(averaged(a, b)),
    "Weighted micro-batches": lambda a, b: averaged(a, times(1.01, b)),
    "Dropping the first micro-batch": lambda a, b: averaged(b),
    "Dropping the last micro-batch": lambda a, b: averaged(a),
    "Clipping each micro-batch": lambda a, b: averaged(clipped(a), clipped(b)),
    "Clipping before averaging": lambda a, b: averaged(clipped(add(a, b))),
    "A factor from the largest entry": each(lambda g: g / mx.abs(g).max()),
    "A factor from the mean square": each(lambda g: g * mx.rsqrt(mx.square(g).mean())),
    "Zeroing some rows": each(lambda g: (g.T * (mx.arange(len(g)) < 2)).T if g.ndim else g),
    "A weight per rank": lambda a, b: averaged(times(1 + 0.01 * rank(), add(a, b))),
}


class Mixed(models.Net):
    """Weights in a plain list stay resident at every stage."""

    def __init__(self):
        super().__init__()
        self.extra = [mx.full((3,), 0.5), mx.eye(3)]

    def __call__(self, x):
        return super().__call__(x) @ self.extra[1] + self.extra[0]


def trained(stage, combine, mode="eager", steps=2, **keywords):
    loop = Loop(sgd(), stage, mode, Mixed(), combine, micro=2, **keywords)
    for step in range(steps):
        loop.step(step)
    return loop.result()


def snapshot(loop):
    """The weights, masters, moments, step and rate, as bytes."""
    ((ours, _),) = loop.optimizer.state[STATE_KEY]
    held = [ours["moments"], ours["store"]]
    held += [loop.model.parameters(), loop.optimizer.step, loop.optimizer.learning_rate]
    return [models.as_numpy(array).tobytes() for _, array in tree_flatten(held)]


def check_max_grad_norm(stage, limit, mode="eager", combine=averaged):
    """On a rank: the run, and the norms that it reported."""
    norms = []

    def reference(*trees):
        gradients, norm = optim.clip_grad_norm(averaged(*trees), limit or math.inf)
        norms.append(norm.item())
        return gradients

    keywords = {"max_grad_norm": limit} if stage else {}
    loop = Loop(sgd(), stage, mode, Mixed(), combine if stage else reference, 2, **keywords)
    for step in range(2):
        loop.step(step)
        if stage:
            norms.append(loop.optimizer.grad_norm.item())
    assert min(norms) > LIMIT
    loop.losses += norms
    return loop.result()


@pytest.mark.parametrize(("limit", "combine"), [(LIMIT, averaged), (LIMIT, add), (1e3, averaged)])
def test_max_grad_norm_clips_by_the_global_norm_and_reports_it(limit, combine, record_property):
    assert_equal_on_fake_ranks(lambda stage: check_max_grad_norm(stage, limit, combine=combine), 3)
    record_property("compatibility", ["Gradient treatments", "max_grad_norm", "works"])


def test_mixed_model_has_both_sharded_and_resident_tensors():
    shapes = dict(tree_flatten(Loop(sgd(), 3, model=Mixed()).gradients(0)))
    assert shapes["extra.1"].shape == (3, 3)
    assert shapes["head"].shape != (3, 13)


def test_trainer_sees_the_true_norm_of_the_summed_gradients():
    def norm(stage):
        loop = Loop(sgd(), stage, model=Mixed())
        return optim.clip_grad_norm(averaged(*map(loop.gradients, range(3))), 1.0)[1].item()

    want, *got = (run_ranks(3, lambda _, stage=stage: norm(stage)) for stage in range(4))
    np.testing.assert_allclose(got, [want] * 3, rtol=1e-5)


@pytest.mark.parametrize("name", RIGHT)
def test_treatment_equals_reference(name, record_property):
    reference = averaged if RIGHT[name] is add else RIGHT[name]
    assert_equal_on_fake_ranks(lambda stage: trained(stage, RIGHT[name] if stage else reference))
    record_property("compatibility", ["Gradient treatments", name, "works"])


def check_caught(stage, combine, mode="eager"):
    loop = Loop(sgd(), stage, mode, combine=combine, micro=2)
    before = snapshot(loop)
    with pytest.raises(RuntimeError, match=CAUGHT):
        # A compiled step cannot raise. The next one does.
        for step in range(1 if mode == "eager" else 2):
            loop.step(step)
    assert snapshot(loop) == before
    assert loop.optimizer.skipped_steps == 0


@pytest.mark.parametrize("name", WRONG)
def test_other_treatment_works_at_stage_one_and_is_caught_above(name, record_property):
    assert_equal_on_fake_ranks(lambda stage: trained(stage, WRONG[name], steps=1), stages=[1])
    run_ranks(2, lambda _: [check_caught(stage, WRONG[name]) for stage in (2, 3)])
    result = "works at stage 1; refused at the first update at stages 2 and 3"
    record_property("compatibility", ["Gradient treatments", name, result])


@pytest.mark.parametrize("stage", [2, 3])
def test_weight_per_rank_is_caught_without_averaging_too(stage):
    run_ranks(2, lambda _: check_caught(stage, lambda a, b: times(1 + rank(), add(a, b))))


def test_factor_computed_from_a_gradients_shape_needs_stage_one(record_property):
    def by_rms(a, b):
        return tree_map(lambda g: g * g.size**0.5 / mx.linalg.norm(g), averaged(a, b))

    assert_same_run(trained(1, by_rms, steps=1), trained(0, by_rms, steps=1))
    with pytest.raises(RuntimeError, match="a gradient's size"):
        trained(3, by_rms, steps=1)
    name = "A factor from the root mean square"
    result = "works at stage 1; refused at the first update at stages 2 and 3"
    record_property("compatibility", ["Gradient treatments", name, result])


@pytest.mark.parametrize("stage", [2, 3])
def test_stale_gradients_are_caught(stage, record_property):
    def run(_):
        loop = Loop(optim.SGD(0.0), stage)
        stale = averaged(loop.gradients(0))
        loop.apply(stale)
        with pytest.raises(RuntimeError, match=r"No backward pass.*stage=1"):
            loop.apply(stale)
        loop.gradients(0)  # The same norms, so only the pass's code differs.
        with pytest.raises(RuntimeError, match=CAUGHT):
            loop.apply(stale)

    run_ranks(2, run)
    row = ["Gradients of an earlier step", "refused at stages 2 and 3"]
    record_property("compatibility", ["Gradient treatments", *row])


def check_skip(stage, poison, mode="eager", combine=averaged):
    """On a rank: only the last one has a bad batch. The reference never sees that step."""
    optimizer = optim.Adam(optim.cosine_decay(0.01, 4), bias_correction=True)
    loop = Loop(optimizer, stage, mode, Mixed(), combine, micro=2)
    loop.step(0)
    if stage:
        before = snapshot(loop)
        loop.step(7, poison if rank() == mx.distributed.init().size() - 1 else 1.0)
        assert loop.optimizer.skipped_steps == 1
        assert snapshot(loop) == before
        assert not math.isfinite(loop.optimizer.grad_norm.item())
        loop.losses.pop()
    loop.step(1)
    return loop.result()


@pytest.mark.parametrize(
    ("poison", "name"),
    [(math.nan, "No average_gradients"), (math.inf, "The trainer's clip_grad_norm")],
)
def test_non_finite_gradient_on_one_rank_is_skipped_by_all(poison, name, record_property):
    reference = averaged if RIGHT[name] is add else RIGHT[name]
    with pytest.warns(RuntimeWarning, match=SKIPPED) as caught:
        assert_equal_on_fake_ranks(
            lambda stage: check_skip(stage, poison, combine=RIGHT[name] if stage else reference)
        )
    assert len(caught) == 2 * 3  # Once on each rank at each stage.
    row = ["A non-finite gradient on any rank", "all ranks skip the update, and warn"]
    record_property("compatibility", ["Gradient treatments", *row])


def check_long_run_of_skips(stage, mode="eager"):
    loop = Loop(sgd(), stage, mode, nn.Linear(5, 3))
    poison = math.nan if rank() else 1.0
    for scale in (poison, poison, 1.0):
        loop.step(0, scale)
    before, steps = snapshot(loop), 0
    with pytest.raises(RuntimeError, match=r"not finite in 20 updates in a row.*no target"):
        while (steps := steps + 1) < 30:
            loop.step(0, poison)
    assert steps == status.MAX_SKIPS_IN_A_ROW + (mode == "compiled")
    assert snapshot(loop) == before


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.filterwarnings("ignore:All ranks skipped")
def test_long_run_of_skips_stops_every_rank(stage):
    run_ranks(2, lambda _: check_long_run_of_skips(stage))


@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_tiny_and_huge_gradients_equal_reference(scale):
    def run(stage):
        loop = Loop(optim.SGD(0.05 / scale), stage, combine=lambda *t: times(0.5, averaged(*t)))
        loop.micro = 2
        for step, size in enumerate([scale, 0.0, scale * 1e-15]):
            loop.step(step, size)
        return loop.result()

    assert_equal_on_fake_ranks(run)


@pytest.mark.parametrize("combine", [averaged, add])
def test_micro_batches_that_cancel_raise_no_alarm(combine):
    def run(stage):
        loop = Loop(sgd(), stage)
        for step, rest in enumerate([0.0, 1e-7, 1e-5, 0.1]):
            trees = loop.gradients(step), loop.gradients(step, rest - 1)
            loop.apply(times(1 / 3, (combine if stage else averaged)(*trees)))
        return loop.result()

    assert_equal_on_fake_ranks(run, stages=[2, 3])


@pytest.mark.parametrize("ranks", [1, 3, 8])
def test_code_reads_the_factor_whatever_the_history_of_norms(ranks):
    """2,000 placeholders over 30 orders of magnitude, whose norms jump about and fall to zero."""
    rng = np.random.default_rng(ranks)
    codes = [NormCode(rank, ranks) for rank in range(ranks)]
    for code in codes:
        code.state["passes"] = mx.array(4090)
    for micro in (1, 2, 7, 64):
        size, sums = 10 ** rng.uniform(-15, 15, 2000), [0] * ranks
        for _ in range(micro):
            norms = size * 10 ** rng.uniform(-9, 0, 2000) * (rng.random(2000) > 0.1)
            sums = [total + one.encode(mx.array(norms)) for total, one in zip(sums, codes)]
        factor = mx.array(10 ** rng.uniform(-4, 4, 2000))
        for rows in (sum(sums) / ranks, sums[0]):
            read, mistreated = codes[0].decode(rows * factor[:, None])
            assert not mistreated.item()
            assert mx.all((mx.abs(read / factor - 1) < 1e-5) | (codes[0].norms == 0)).item()
        for code in codes:
            code.clear()


def on_a_real_rank():
    def clipping(stage):
        want = check_max_grad_norm(0, LIMIT)
        assert_same_run(check_max_grad_norm(stage, LIMIT, "compiled"), want)

    def long_run_with_the_trainers_clipping(stage):
        combine = RIGHT["The trainer's clip_grad_norm"]
        want = trained(0, combine, steps=40)
        assert_same_run(trained(stage, combine, "compiled", steps=40), want)

    def skipping(stage):
        with pytest.warns(RuntimeWarning, match=SKIPPED):
            assert_same_run(check_skip(stage, math.nan, "compiled"), check_skip(0, None))

    def stopping(stage):
        check_long_run_of_skips(stage, "compiled")

    def catching(stage):
        if stage > 1:
            for name in ("Clipping by value", "Weighted micro-batches"):
                check_caught(stage, WRONG[name], "compiled")
            return
        loop = Loop(sgd(), 1, combine=lambda tree: times(1 + rank(), averaged(tree)))
        with pytest.raises(RuntimeError, match="differ between them now"):
            loop.step(0)

    checks = (clipping, long_run_with_the_trainers_clipping, skipping, stopping, catching)
    cases = {f"{c.__name__}, stage {s}": (c, s) for c in checks for s in (1, 2, 3)}
    return cluster.verdicts(cases, lambda _, case: case[0](case[1]))


@pytest.mark.long
def test_compiled_steps_on_real_ranks_clip_skip_and_catch(tmp_path):
    for results in cluster.launch(2, on_a_real_rank, tmp_path, deadline=550):
        assert list(results.values()) == [None] * 15, results


@pytest.mark.parametrize("size", [5, 2**16, 2**16 + 1])
@pytest.mark.parametrize("dtype", [mx.float32, mx.float16], ids=str)
def test_squared_norm_counts_every_element_in_float32(size, dtype):
    # Squares too large for float16, whose sum float32 holds exactly.
    values = 256 * np.random.default_rng(0).integers(1, 8, size)
    assert squared_norm(mx.array(values).astype(dtype)).item() == np.square(values).sum()
