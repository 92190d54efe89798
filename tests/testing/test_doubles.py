import mlx.core as mx
import numpy as np
import psutil
import pytest

from sharded_optim import ClusterError
from sharded_optim.testing import rehearse, run_ranks


def test_fake_group_does_real_arithmetic():
    def rank(group):
        mine = mx.array([group.rank() + 1.0])
        assert mx.distributed.init() is group
        ops = (mx.distributed.all_sum, mx.distributed.all_max, mx.distributed.all_gather)
        return group.rank(), [op(mine).tolist() for op in ops]

    assert run_ranks(8, rank) == [(r, [[36], [8], list(range(1, 9))]) for r in range(8)]
    assert mx.distributed.init().size() == 1


def test_each_rank_has_its_own_numpy_generator():
    def rank(_):
        np.random.seed(3)
        mx.distributed.all_sum(mx.array(1))
        return np.random.rand()

    assert run_ranks(3, rank) == [np.random.RandomState(3).rand()] * 3


def test_a_rank_that_raises_ends_the_rest():
    def rank(group):
        if group.rank() == 5:
            raise KeyError("mine")
        mx.distributed.all_sum(mx.array(1))

    with pytest.raises(KeyError, match="rank 5 of 8"):
        run_ranks(8, rank)


@pytest.mark.parametrize(
    ("odd_one", "message"),
    [
        (
            lambda: mx.distributed.all_gather(mx.ones(2)),
            "all_sum of float32.2. on rank 0, all_gather",
        ),
        (lambda: mx.distributed.all_sum(mx.ones(3)), r"float32\[3\] on rank 2"),
        (lambda: None, "would hang: rank 0 waits for all_sum"),
        (lambda: mx.distributed.recv((1,), mx.float32, 1), "rank 2 waits for a message"),
    ],
)
def test_ranks_that_disagree_give_an_error(odd_one, message):
    with pytest.raises(ClusterError, match=message):
        run_ranks(3, lambda g: odd_one() if g.rank() == 2 else mx.distributed.all_sum(mx.ones(2)))


def test_compile_is_back_afterwards():
    run_ranks(2, lambda _: None)
    traces = []
    compiled = mx.compile(lambda x: (traces.append(1), x)[1])
    compiled(mx.array(1)), compiled(mx.array(1))
    assert traces == [1]


def test_rehearsal_has_true_shapes():
    with rehearse(8) as group:
        assert (group.rank(), mx.distributed.init().size()) == (0, 8)
        assert mx.distributed.all_gather(mx.ones((2, 3))).shape == (16, 3)
    assert mx.distributed.init().size() == 1


def test_runs_reuse_their_threads():
    counts = []
    for _ in range(3):
        run_ranks(4, lambda _: mx.distributed.all_sum(mx.array(1)))
        counts.append(psutil.Process().num_threads())
    assert counts[2] <= counts[0]
