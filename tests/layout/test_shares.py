"""Unequal shares: the plain optimizer's weights, from state and traffic in proportion."""

from collections import Counter

import mlx.core as mx
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_flatten

from sharded_optim import ShardedOptimizer, shard
from sharded_optim.distributed.collectives import Collectives
from sharded_optim.distributed.transport import connect
from sharded_optim.layout.partition import Partition
from sharded_optim.testing import run_ranks
from sharded_optim.testing.fake import _FakeGroup
from tests.distributed.common import SLOW_MPI
from tests.support import cluster, models
from tests.support.checkpoints import contents
from tests.support.marks import slow
from tests.support.parity import OPTIMIZERS, assert_same_run, loop_run, trainer_run

SHARES = [[1, 3], [5, 1, 2]]


@pytest.mark.parametrize("shares", [*SHARES, [16e9, 64e9], [0.31, 0.69], [1, 1000], [2, 2]])
def test_spans_are_aligned_and_in_proportion(shares):
    partition = Partition.of(len(shares), shares)
    size = partition.padded(1001)
    spans = [partition.span(size, rank) for rank in range(len(shares))]
    assert [index for span in spans for index in span] == list(range(size))
    for rank, (span, share) in enumerate(zip(spans, shares)):
        assert len(span) / size == pytest.approx(share / sum(shares), rel=0.02)
        assert span.start % 16 == 0 and partition.piece_size(len(span), rank) == size


def on_real_ranks(shares):
    def run(stage, kind):
        model, keywords = models.tuned(models.llama(layers=2), kind), {"shares": shares}
        data = models.rows(longest=20)
        return trainer_run(
            model, OPTIMIZERS["sgd"](), stage, f"{kind}{stage}", keywords=keywords, data=data
        )

    want = run(0, "all")
    for stage in (1, 2, 3):
        assert_same_run(run(stage, "all"), want)


@pytest.mark.long
@pytest.mark.parametrize(
    ("shares", "backend"),
    [([5, 1, 2], "ring"), slow([1, 3], "ring"), pytest.param([1, 3], "mpi", marks=SLOW_MPI)],
)
def test_real_ranks_give_the_plain_optimizers_weights(shares, backend, tmp_path):
    cluster.launch(len(shares), on_real_ranks, tmp_path, shares, backend=backend)


@pytest.mark.parametrize(
    ("make", "keywords"),
    [
        (OPTIMIZERS["adamw"], {"offload": "all"}),
        (lambda: optim.Muon(0.01), {}),
        (lambda: optim.Adafactor(0.01), {"stage": 2}),
        (OPTIMIZERS["sgd"], {"memory_budget": 1e9}),
    ],
)
def test_other_features_give_the_plain_optimizers_weights(make, keywords):
    def run(stage=3, **keywords):
        return run_ranks(3, lambda _: loop_run(models.Net(), make(), stage, micro=2, **keywords))[0]

    assert_same_run(run(shares=SHARES[1], **keywords), run(0))


def test_lean_state_gives_what_it_gives_with_equal_shares():
    def run(shares):
        keywords = {"lean_state": True, "shares": shares}
        return run_ranks(2, lambda _: loop_run(models.Net(), optim.Adam(0.01), 3, **keywords))[0]

    assert_same_run(run([1, 3]), run(None))


@pytest.mark.parametrize("lean", [False, True])
@pytest.mark.parametrize("shares", SHARES)
def test_each_ranks_state_follows_its_share(shares, lean):
    def held(_):
        model = models.llama(layers=2, width=128)
        optimizer = ShardedOptimizer(optim.Adam(0.1), model, shares=shares, lean_state=lean)
        store = optimizer._sharding.parts.store
        return sum(a.nbytes for _, a in tree_flatten([store.state(True), store.state(False)]))

    sizes = np.array(run_ranks(len(shares), held))
    assert sizes / sizes.sum() == pytest.approx(np.array(shares) / sum(shares), rel=0.05)


@pytest.mark.parametrize("backend", ["ring", "jaccl"])
@pytest.mark.parametrize("shares", SHARES)
def test_each_element_crosses_to_each_other_rank_once(shares, backend, monkeypatch):
    sent, send, size = Counter(), _FakeGroup.send, 16 * sum(shares)

    def counted(self, x, dst):
        sent["elements"] += x.size
        return send(self, x, dst)

    monkeypatch.setattr(_FakeGroup, "send", counted)
    monkeypatch.setattr(_FakeGroup, "collective", None)

    def rank(group):
        comm = Collectives(connect(group, 60))
        comm.share_out(Partition.of(len(shares), shares))
        return comm.gather(comm.reduce_scatter(mx.arange(size), ""), "").tolist()

    for whole in run_ranks(len(shares), rank, backend=backend):
        assert whole == [len(shares) * index for index in range(size)]
    assert sent["elements"] == 2 * (len(shares) - 1) * size


def test_a_checkpoint_passes_between_any_shares(tmp_path):
    def first(_):
        run = loop_run(models.Net(), optim.Adam(0.01), 3, shares=SHARES[0])
        run.optimizer.save_checkpoint(tmp_path / "first")

    def second(_):
        optimizer = ShardedOptimizer(optim.Adam(0.01), models.Net(), stage=2, shares=SHARES[1])
        optimizer.load_checkpoint(tmp_path / "first")
        optimizer.save_checkpoint(tmp_path / "second")

    run_ranks(2, first)
    run_ranks(3, second)
    assert contents(tmp_path / "second") == contents(tmp_path / "first")


def test_each_rank_is_held_to_its_own_budget():
    def stage(group, shares):
        budget, model = [0.6e6, 4e6][group.rank()], models.llama(layers=8)
        return ShardedOptimizer(optim.Adam(0.1), model, memory_budget=budget, shares=shares).stage

    assert run_ranks(2, lambda group: stage(group, [1, 7])) == [3, 3]
    with pytest.raises(ValueError, match="on rank 0"):
        run_ranks(2, lambda group: stage(group, [7, 1]))


def test_a_model_that_is_only_run_takes_shares():
    def logits(**keywords):
        model = shard(models.llama(), **keywords) if keywords else models.llama()
        return model(mx.array([[1, 2, 3]])).tolist()

    assert run_ranks(2, lambda _: logits(shares=[1, 3])) == [logits()] * 2


@pytest.mark.parametrize(
    ("shares", "backend", "expected"),
    [
        ([1, 2, 3], "ring", "3 numbers, and there are 2 ranks"),
        ([1, 0], "ring", "above 0 for each rank"),
        ("1,3", "ring", "above 0 for each rank"),
        ([1, 1e9], "ring", "1000 times"),
        ([1, 3], "nccl", "send and recv"),
    ],
)
def test_bad_shares_are_refused(shares, backend, expected):
    with pytest.raises(ValueError, match=expected):
        run_ranks(
            2,
            lambda _: ShardedOptimizer(optim.SGD(0.1), models.Net(), shares=shares),
            backend=backend,
        )
