"""Reading a weight outside any call is the same before and after a validation."""

import mlx.core as mx
import mlx.optimizers as optim

from tests.support import cluster, models
from tests.support.loops import Loop
from tests.support.parity import assert_same_run


def validates_and_reads(stage):
    loop = Loop(optim.SGD(0.1), stage)
    model = loop.model
    for number in range(2):
        loop.validate()
        if loop.rank == 0:
            assert model.blocks[0].layers[1].weight.shape == (13, 13)
        loop.step(number)
    # All ranks may also use the values, as a loss does that applies a head itself.
    x, _ = models.net_batch(7, loop.rank)
    out = model(x).sum()
    loop.losses.append((out + sum(mx.sin(b.layers[1].weight).sum() for b in model.blocks)).item())
    if loop.rank == 1:
        assert model.first.weight.dtype == mx.float32
    if stage:
        loop.optimizer.save_checkpoint("checkpoint")
    return loop.result()


def compare():
    assert_same_run(validates_and_reads(3), validates_and_reads(0))


def test_one_rank_may_look_at_a_shape_after_validation(tmp_path):
    cluster.launch(2, compare, tmp_path)
