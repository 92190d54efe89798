"""Under mlx-lm's bare, compiled trainer, ranks wait for a late one on the host.

Metal would kill a rank that waited these seven seconds inside a graph.
"""

import os
import time
from pathlib import Path

import mlx.core as mx
import pytest

from sharded_optim.distributed.cluster import Cluster
from tests.distributed.common import NEEDS_MPI, this_rank, wait_until
from tests.support import cluster, models, parity

LATE_SECONDS = 7


class Witness:
    """Each rank notes the meeting that it is in, where the other can read it."""

    def __init__(self):
        self.meetings, self.waits = 0, []
        meet = Cluster.meet

        def noted(cluster, *args, **keywords):
            self.meetings += 1
            cluster.drain()
            # With nothing left on its streams, this rank can only be waiting on the host.
            mx.synchronize(), mx.synchronize(cluster.comm.stream)
            marker = Path(f"meeting{self.meetings}")
            marker.touch()
            meet(cluster, *args, **keywords)
            marker.unlink()

        Cluster.meet = noted

    def be_late(self, rank, where):
        if this_rank() == rank and where not in self.waits:
            time.sleep(LATE_SECONDS)
            wait_until(Path(f"../rank{1 - rank}/meeting{self.meetings + 1}").exists, 60)
            self.waits.append(where)


def train(stage, places):
    from mlx_lm.tuner import trainer

    witness = Witness()

    def be_late(rank, where):
        if where in places:
            witness.be_late(rank, where)

    def loss(model, *batch):
        if model.training:
            be_late(1, "tracing")
        return trainer.default_loss(model, *batch)

    def batches(**keywords):
        for index, batch in enumerate(trainer.iterate_batches(**keywords)):
            if not keywords.get("loop"):
                be_late(1, "validation data")
            elif index == 1:
                be_late(1, "data")
            yield batch

    class SlowFile(os.PathLike):
        def __init__(self, path):
            self.path = str(path)

        def __fspath__(self):
            return self.path

        def __str__(self):
            be_late(0, "a save")
            return self.path

    def late_train(*args, **keywords):
        args[4].adapter_file = SlowFile(args[4].adapter_file)
        trainer.train(*args, loss=loss, iterate_batches=batches, **keywords)

    def run(stage, **keywords):
        model, optimizer = models.llama(layers=1), parity.OPTIMIZERS["sgd"]()
        return parity.trainer_run(
            model, optimizer, stage, f"stage{stage}", steps_per_eval=100, **keywords
        )

    parity.assert_same_run(run(stage, train=late_train), run(0))
    return witness.waits


SLOW = pytest.mark.slow
PLACES = ["tracing", "data", "a save"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("backend", "stage", "places"),
    [
        ("ring", 3, ["data"]),
        pytest.param("ring", 3, PLACES, marks=SLOW),
        pytest.param("mpi", 3, [*PLACES, "validation data"], marks=[SLOW, NEEDS_MPI]),
        pytest.param("ring", 2, PLACES, marks=SLOW),
        pytest.param("ring", 1, PLACES, marks=SLOW),
    ],
)
def test_a_late_rank_is_awaited_on_the_host(backend, stage, places, tmp_path):
    waits = cluster.launch(2, train, tmp_path, stage, places, backend=backend, deadline=500)
    assert sorted(waits[0] + waits[1]) == sorted(places)


def run_out(loop):
    """Rank 1 has one batch fewer, in training (`loop`) or in validation."""
    from mlx_lm.tuner import trainer

    def batches(**keywords):
        for index, batch in enumerate(trainer.iterate_batches(**keywords)):
            if index == this_rank() == 1 and keywords.get("loop", False) == loop:
                return
            yield batch

    def train(model, optimizer, *args, **keywords):
        optimizer._sharding.cluster.watchdog.timeout = 10
        trainer.train(model, optimizer, *args, iterate_batches=batches, **keywords)

    optimizer = parity.OPTIMIZERS["sgd"]()
    parity.trainer_run(models.llama(layers=1), optimizer, 3, ".", train=train, val_batches=2)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["ring", pytest.param("mpi", marks=NEEDS_MPI)])
@pytest.mark.parametrize("loop", [True, False])
def test_running_out_of_batches_under_the_trainer_ends_all_ranks(backend, loop, tmp_path):
    env = {"MLX_DISABLE_COMPILE": "1"}
    outcomes = cluster.outcomes(2, cluster.call(run_out, loop), tmp_path, backend=backend, env=env)
    for rank, outcome in enumerate(outcomes):
        assert outcome.status != 0
        assert f"sharded-optim: rank {rank}" in outcome.output
    assert not list(tmp_path.rglob("*.safetensors"))
