"""After SIGTERM, a rank gives up on a peer that has died in silence, and not on a slow one."""

import os
import signal
import threading
import time
from types import SimpleNamespace

import mlx.core as mx
import pytest

from sharded_lm import lora
from sharded_lm.training.folder import claimed
from sharded_optim.distributed import watchdog
from tests.lm.training.test_interruptions import after_iteration
from tests.support.forked import Forked
from tests.support.tiny_model import DATA


def train_until_rank_one_goes_silent(rank, argv):
    watchdog._LEAST_PATIENCE_SECONDS = watchdog._PATIENCE_FACTOR = 1
    if rank == 1:
        after_iteration(2, lambda: time.sleep(600))
    mx.disable_compile()
    lora.main(argv)


def test_one_sigterm_ends_the_survivor_and_frees_its_folder(model, tmp_path):
    argv = ["--model", str(model), "--data", str(DATA), "--train", "--zero-stage=3"]
    argv += ["--num-layers=1", "--val-batches=1", "--steps-per-report=1", "--timeout=3600"]
    with Forked(2, tmp_path, train_until_rank_one_goes_silent, [*argv, "--iters=9"]) as ranks:
        ranks.wait_for(0, "2/9")
        os.kill(ranks.processes[0].pid, signal.SIGTERM)
        (survivor,) = ranks.wait([0], deadline=120)
    assert survivor.status == watchdog.EXIT_STATUS
    assert "got SIGTERM and has waited" in survivor.output
    with claimed(tmp_path / "rank0" / "adapters"):
        pass


class GaveUp(Exception):
    pass


class Ticked(watchdog.Watchdog):
    """One whose time passes only when the test says so."""

    def _fire(self, what):
        raise GaveUp(what)

    def wait(self, seconds, sigterm_after=None):
        self._meetings += 1
        self._in_meeting = True
        monitor = SimpleNamespace(probe=threading.Thread())
        for tick in range(int(seconds / watchdog._TICK_SECONDS) + 1):
            if tick * watchdog._TICK_SECONDS == sigterm_after:
                self.terminated = True
            self.tick(monitor)


def test_a_run_with_short_waits_gives_up_half_a_minute_after_sigterm():
    dog = Ticked(0, 2, 600, None)
    dog.wait(2)
    dog.wait(29, sigterm_after=0)
    dog = Ticked(0, 2, 600, None)
    dog.wait(2)
    with pytest.raises(GaveUp, match="got SIGTERM and has waited 30 s for rank 1"):
        dog.wait(31, sigterm_after=0)


def test_a_run_that_is_always_slow_is_left_to_reach_its_update():
    dog = Ticked(0, 2, 600, None)
    dog.wait(100)
    dog.wait(150, sigterm_after=10)
    dog.wait(200)
    with pytest.raises(GaveUp, match=r"has waited 600 s .* raise `timeout`"):
        dog.wait(601)


def test_the_patience_counts_from_the_signal():
    Ticked(0, 2, 600, None).wait(120, sigterm_after=100)
    with pytest.raises(GaveUp, match="got SIGTERM"):
        Ticked(0, 2, 600, None).wait(131, sigterm_after=100)
