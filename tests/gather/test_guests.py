"""`shard`: a teacher beside a student."""

import gc
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest

from sharded_optim import ShardedOptimizer, shard
from sharded_optim.testing import rehearse, run_ranks
from tests.support import cluster, models
from tests.support.parity import Run, assert_same_run, whole_weights, wrap


def distil(stage, where, compiled, keywords, teacher_first=True):
    rank = mx.distributed.init().rank()
    teacher, student = models.llama(seed=1), models.llama(layers=2)
    start = models.weights_of(student)
    if keywords is not None and teacher_first:
        assert shard(teacher, **keywords) is teacher
    optimizer = wrap(optim.SGD(0.5), student, stage)
    if keywords is not None and not teacher_first:
        shard(teacher, **keywords)

    def loss(tokens, targets):
        targets = teacher(tokens) if targets is None else targets
        return mx.square(student(tokens) - mx.stop_gradient(targets)).mean()

    def step(*batch):
        value, gradients = nn.value_and_grad(student, loss)(*batch)
        optimizer.update(student, nn.average_gradients(gradients))
        return value

    state, losses = [student.state, optimizer.state], []
    step = mx.compile(step, state, state) if compiled else step
    for number in range(3):
        tokens = mx.random.randint(0, 96, (2, 5 + rank), key=mx.random.key(10 * number + rank))
        losses.append(step(tokens, teacher(tokens) if where == "before" else None))
        mx.eval(state, losses)
        losses.append(loss(tokens, None))
    return Run(start, whole_weights(student, optimizer), [value.item() for value in losses])


DISK = {"offload": "frozen", "offload_dir": "scratch"}
CASES = {
    "in the loss, compiled": (3, "inside", True, {}),
    "in the loss, eager": (2, "inside", False, {}, False),
    "before the step": (3, "before", True, {}),
    "beside a plain optimizer": (0, "before", True, {}),
    "on disk, compiled": (3, "inside", True, DISK),
    "on disk, sharded later": (2, "inside", True, DISK, False),
    "on disk, beside a plain optimizer": (0, "inside", False, DISK),
}


def compare_cases():
    want = distil(0, "inside", True, None)
    return cluster.verdicts(CASES, lambda _, case: assert_same_run(distil(*case), want))


@pytest.mark.slow
def test_a_student_learns_from_a_sharded_teacher_what_it_would_from_a_whole_one(tmp_path):
    assert cluster.launch(2, compare_cases, tmp_path) == [dict.fromkeys(CASES)] * 2


@pytest.mark.parametrize("stage", [0, 1])
def test_transfers_that_nothing_orders_against_the_trainers_are_refused(stage):
    with pytest.raises(RuntimeError, match="Call it before the step"):
        run_ranks(2, lambda _: distil(stage, "inside", False, {}))


@pytest.mark.parametrize(("offload", "least", "most"), [("none", 0.24, 0.3), ("frozen", 0, 0.05)])
@pytest.mark.usefixtures("short_rows")
def test_a_teacher_holds_little_between_compiled_steps(offload, least, most, tmp_path):
    gc.collect()
    before, tokens = mx.get_active_memory(), mx.array([[1, 2, 3]])
    with rehearse(4):
        teacher, student = models.llama(layers=8, width=128), models.llama(layers=1)
        size = sum(weight.nbytes for weight in models.weights_of(teacher).values())
        shard(teacher, offload=offload, offload_dir=tmp_path)
        optimizer = ShardedOptimizer(optim.SGD(0.1), student)
        state = [student.state, optimizer.state]

        @partial(mx.compile, inputs=state, outputs=state)
        def step(x):
            loss = nn.value_and_grad(student, lambda: mx.square(student(x) - teacher(x)).mean())
            optimizer.update(student, loss()[1])

        for _ in range(2):
            step(tokens)
            mx.eval(state)
        mx.synchronize()
    assert least < (mx.get_active_memory() - before) / size < most


@pytest.mark.usefixtures("short_rows")
def test_a_teacher_joins_the_live_student_and_not_one_whose_trace_failed():
    tokens = mx.array([[1, 2, 3]])

    def step(student, optimizer, fails):
        def loss():
            difference = student(tokens) - teacher(tokens)
            if fails:
                raise LookupError
            return mx.square(difference).mean()

        def update():
            optimizer.update(student, nn.value_and_grad(student, loss)()[1])

        state = [student.state, optimizer.state]
        mx.compile(update, state, state)()
        mx.eval(state)

    with rehearse(2):
        teacher = shard(models.llama(layers=1))
        students = [models.llama(layers=1) for _ in range(4)]
        optimizers = [ShardedOptimizer(optim.SGD(0.1), student) for student in students]
        for student, optimizer in zip(students[:-1], optimizers):
            with pytest.raises(LookupError):
                step(student, optimizer, fails=True)
        step(students[-1], optimizers[-1], fails=False)
    assert optimizers[-1].grad_norm.item() > 0


def test_options_for_training_are_refused():
    with pytest.raises(TypeError, match="'lean_state', and takes only offload"):
        shard(models.Net(), lean_state=True)
