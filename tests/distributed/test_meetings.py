"""Ranks that do different things get an error, on real processes, where it could be a hang."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

from sharded_optim import ShardedOptimizer
from tests.distributed.common import NO_KERNELS, REAL_BACKENDS, Job, failure_of, this_rank
from tests.support import cluster, models, parity


class Experts(nn.Module):
    """Routes in Python, so a rank's graph holds only the expert that it chose."""

    def __init__(self):
        super().__init__()
        self.up = nn.Linear(7, 7)
        self.experts = [nn.Linear(7, 7) for _ in range(3)]

    def __call__(self, x):
        return x + mx.tanh(self.experts[this_rank()](self.up(x)))


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        mx.random.seed(0)
        self.first, self.last = nn.Linear(5, 7), nn.Linear(7, 3)
        self.layers = [Experts(), Experts()]

    def __call__(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x)
        return self.last(x)


def generate(model, tokens):
    x = mx.ones((1, 5))
    for _ in range(tokens):
        x = mx.concatenate([model(x), x[:, :2]], axis=1)
        mx.eval(x)
    return x.tolist()


def assert_trains_like_the_reference(model, stages):
    want = parity.loop_run(model(), parity.OPTIMIZERS["sgd"](), 0, steps=2)
    for stage in stages:
        got = parity.loop_run(model(), parity.OPTIMIZERS["sgd"](), stage, steps=2)
        parity.assert_same_run(got, want)


def calls_alone():
    job = Job()
    told = failure_of(generate, job.model, 1) if this_rank() else failure_of(job.optimizer.unshard)
    # Nothing was changed by the call that was refused.
    job.step()
    want = parity.loop_run(models.Net(), parity.OPTIMIZERS["sgd"](), 0, steps=1)
    got = parity.whole_weights(job.model, job.optimizer)
    parity.assert_same_weights(got, want.weights, want.start)
    return told


def generates_more():
    job = Job()
    return failure_of(lambda: (generate(job.model, 2 + this_rank()), job.step()))


def generates_more_when_gathered():
    job = Job()
    with job.optimizer.gathered():
        got = generate(job.model, 1 + 3 * this_rank())
    np.testing.assert_array_equal(got, generate(models.Net(), 1 + 3 * this_rank()))
    job.step()


def generates_more_from_the_disk():
    def adapted():
        return models.tuned(models.llama(layers=1), "lora")

    def logits(model):
        return [np.array(model(mx.arange(1, n + 2)[None])) for n in range(1 + 3 * this_rank())]

    model = adapted()
    optimizer = ShardedOptimizer(optim.SGD(0.1), model, offload="frozen", offload_dir="scratch")
    for got, want in zip(logits(model), logits(adapted()), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-6)
    gradients = nn.value_and_grad(model, lambda: model(mx.arange(4)[None]).mean())()[1]
    optimizer.update(model, nn.average_gradients(gradients))
    mx.eval(model.state, optimizer.state)
    return optimizer.step.item()


def fails_when_gathered():
    def divide():
        with job.optimizer.gathered():
            return 1 / this_rank()

    job = Job()
    told = failure_of(divide)
    job.step()
    return told


def runs_out(**keywords):
    job = Job(**keywords)
    told = failure_of(lambda: (job.step(2 - this_rank()), job.optimizer.save_checkpoint("saved")))
    return [told, failure_of(job.optimizer.save_checkpoint, "saved")]


def play():
    cases = {
        "alone": calls_alone,
        "more": generates_more,
        "gathered": generates_more_when_gathered,
        "from the disk": generates_more_from_the_disk,
        "fails": fails_when_gathered,
        "out 1": lambda: runs_out(stage=1),
        "out 2": lambda: runs_out(stage=2),
        "out 3": lambda: runs_out(stage=3),
        "experts": lambda: failure_of(assert_trains_like_the_reference, Mixture, [1, 2, 3]),
        "experts as units": lambda: failure_of(Job(Mixture(), units=["layers.*.experts.*"]).step),
    }
    return {name: case() for name, case in cases.items()}


@pytest.fixture(scope="module", params=REAL_BACKENDS)
def told(request, tmp_path_factory):
    """For each case, what each rank was told."""
    folder = tmp_path_factory.mktemp("meetings")
    ranks = cluster.launch(2, play, folder, backend=request.param, env=NO_KERNELS)
    assert not list(folder.glob("rank0/*saved*"))
    return {name: [rank[name] for rank in ranks] for name in ranks[0]}


@pytest.mark.long
def test_calling_the_model_on_one_rank_is_a_named_error(told):
    for message in told["alone"]:
        assert "rank 0 is at unshard(), rank 1 at a forward pass" in message
        assert "optimizer.gathered()" in message


def test_generating_more_tokens_on_one_rank_is_a_named_error(told):
    for message in told["more"]:
        assert "rank 0 is at a training step, rank 1 at a forward pass" in message
        assert "offload='frozen'" in message


def test_generating_more_tokens_on_one_rank_works_when_gathered_or_from_the_disk(told):
    assert told["gathered"] == [None, None]
    assert told["from the disk"] == [1, 1]


def test_an_exception_inside_gathered_reaches_the_other_ranks(told):
    assert told["fails"][0].startswith("ZeroDivisionError")
    assert "Rank 0 failed at the end of gathered(): division by zero" in told["fails"][1]


def assert_ran_out(first, second):
    assert "rank 0 is at a training step, rank 1 at save_checkpoint()" in first
    # Rank 0's state awaits the step's collectives, which would pair with the save's.
    assert "cannot go on to save_checkpoint() after an earlier fault" in second


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_running_out_of_batches_is_a_named_error_and_no_save_follows(told, stage):
    for messages in told[f"out {stage}"]:
        assert_ran_out(*messages)


def test_ranks_may_route_to_different_experts(told):
    assert told["experts"] == [None, None]


def test_experts_as_units_of_their_own_are_a_named_error(told):
    for message in told["experts as units"]:
        assert "Ranks 0 and 1 would gather different units in a training step" in message


def play_compiled():
    job = Job(Mixture(), compiled=True)
    job.step(2)
    want = parity.loop_run(Mixture(), parity.OPTIMIZERS["sgd"](), 0, steps=2)
    got = parity.whole_weights(job.model, job.optimizer)
    parity.assert_same_weights(got, want.weights, want.start)
    apart = Job(Mixture(), compiled=True, units=["layers.*.experts.*"])
    return [failure_of(apart.step), runs_out(model=Mixture(), compiled=True)]


def test_a_compiled_step_meets_too(tmp_path):
    for experts, ran_out in cluster.launch(2, play_compiled, tmp_path):
        assert "would gather different units in a training step" in experts
        assert_ran_out(*ran_out)
