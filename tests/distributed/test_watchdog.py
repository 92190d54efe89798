"""A rank that waits for ever is ended with a message, and no other."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import pytest

from sharded_optim.checkpoint import tensorfile
from sharded_optim.distributed.watchdog import EXIT_STATUS
from tests.distributed.common import (
    NO_KERNELS,
    REAL_BACKENDS,
    Job,
    failure_of,
    mlx_launch,
    this_rank,
    wait_until,
)
from tests.support import cluster

on_each_backend = pytest.mark.parametrize("backend", REAL_BACKENDS)


def train_until_fault(name, inside, timeout):
    """The last rank signals itself, between two steps or after it has agreed to the third."""
    Path("pid").write_text(str(os.getpid()))
    job = Job()
    job.step(2)
    job.shorten_timeout(timeout)
    if this_rank() == mx.distributed.init().size() - 1:
        if inside:
            meet = job.optimizer._sharding.cluster.meet
            job.optimizer._sharding.cluster.meet = lambda *a, **k: (meet(*a, **k), strike(name))
        else:
            strike(name)
    job.step(2)


def strike(name):
    if name == "exception":
        raise KeyError("no such column")
    os.kill(os.getpid(), getattr(signal, name))


def survivors(folder, backend, fault, inside=False, timeout=2, count=2):
    command = cluster.call(train_until_fault, fault, inside, timeout)
    with cluster.Ranks(count, command, folder, backend=backend, env=NO_KERNELS) as ranks:
        if fault == "SIGSTOP":
            try:
                wait_until(
                    lambda: all("sharded-optim" in ranks.output(r) for r in range(count - 1))
                )
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(Path(folder, f"rank{count - 1}/pid").read_text()), signal.SIGKILL)
        outcomes = ranks.wait(120)
    assert all(outcome.status != 0 for outcome in outcomes), outcomes
    return outcomes


@on_each_backend
def test_a_suspended_rank_is_reported_with_the_step_and_the_stack(backend, tmp_path):
    waiting, _ = survivors(tmp_path, backend, "SIGSTOP")
    assert waiting.status == EXIT_STATUS
    assert "rank 0, at step 3, has waited 2 s for rank 1 at the meeting for a" in waiting.output
    assert "in train_until_fault" in waiting.output


@pytest.mark.long
@on_each_backend
def test_a_rank_suspended_inside_a_step_is_reported(backend, tmp_path):
    waiting, _ = survivors(tmp_path, backend, "SIGSTOP", inside=True)
    assert waiting.status == EXIT_STATUS
    assert "has waited 2 s for rank 1 in a collective that follows" in waiting.output


@on_each_backend
@pytest.mark.parametrize("inside", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_killed_rank_is_reported(backend, inside, tmp_path):
    for rank, outcome in enumerate(survivors(tmp_path, backend, "SIGKILL", inside, count=3)[:2]):
        assert f"sharded-optim: rank {rank}" in outcome.output
        assert f"one of ranks {1 - rank}, 2" in outcome.output


@pytest.mark.long
def test_an_exception_on_one_rank_ends_the_others_long_before_the_timeout(tmp_path):
    *others, failed = survivors(tmp_path, "ring", "exception", timeout=3600, count=3)
    assert "sharded-optim: rank 2 stops: KeyError: 'no such column'" in failed.output
    for rank, outcome in enumerate(others):
        assert f"Rank {rank} lost one of ranks {1 - rank}, 2 at a training step" in outcome.output


@pytest.mark.long
@on_each_backend
def test_an_exception_inside_a_step_ends_a_launched_job_long_before_the_timeout(backend, tmp_path):
    """The others are inside a graph. The failed rank exits, and the launcher ends them."""
    env = os.environ | NO_KERNELS | {"PYTHONPATH": str(cluster.ROOT)}
    if backend == "mpi":
        launcher = ["mpirun", "--oversubscribe", "--allow-run-as-root", "-n", "2"]
        launcher += ["--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]
        env["MLX_MPI_LIBNAME"] = "libmpi.so.40"
    else:
        launcher = [*mlx_launch(2), "--"]
    command = [*launcher, *cluster.call(train_until_fault, "exception", True, 150)]
    done = subprocess.run(
        command, cwd=tmp_path, env=env, input="", capture_output=True, text=True, timeout=300
    )
    assert "sharded-optim: rank 1 stops: KeyError" in done.stderr
    assert "has waited" not in done.stderr
    assert not (tmp_path / "result.json").exists()


def queue_a_failure():
    """An array that fails on the CPU's stream after it is queued, as a lost connection does."""
    while True:
        with mx.stream(mx.cpu), contextlib.suppress(RuntimeError):  # It failed too soon.
            slow = mx.zeros((300, 300)) @ mx.zeros((300, 300))
            mx.async_eval(inverse := mx.linalg.inv(slow))
            return inverse


def stay_healthy():
    job = Job()
    job.step()
    job.shorten_timeout(3)
    time.sleep(4)
    job.step()

    # A stream's error goes to the training thread, which may catch it and carry on.
    job.shorten_timeout(600)
    for _ in range(3):
        inverse = queue_a_failure()
        time.sleep(0.6)
        assert "LU factorization" in failure_of(mx.eval, inverse)

    # Each piece of this save takes a fraction of the timeout, and the whole takes longer.
    slow = Job(nn.Sequential(*(nn.Linear(4, 4) for _ in range(8))), units=[nn.Linear])
    slow.shorten_timeout(3)
    writes, real = [], tensorfile.raw_bytes

    def slow_disk(chunk):
        writes.append(time.sleep(0.25))
        return real(chunk)

    with mock.patch.object(tensorfile, "raw_bytes", slow_disk):
        slow.optimizer.save_trainable_weights("weights")
    assert this_rank() or 0.25 * len(writes) > 3

    # Leave while the stream is being probed.
    slow.shorten_timeout(0.5)
    stay_healthy.kept = slow
    time.sleep(1)


@pytest.mark.slow
@on_each_backend
def test_idling_a_caught_error_a_slow_save_and_exit_are_left_alone(backend, tmp_path):
    outcomes = cluster.succeed(
        2, cluster.call(stay_healthy), tmp_path, backend=backend, env=NO_KERNELS
    )
    assert [outcome.output for outcome in outcomes] == ["", ""]
    assert (tmp_path / "rank0/weights.safetensors").exists()


def idle_on_an_error():
    job = Job()
    job.shorten_timeout(1)
    inverse = queue_a_failure()
    time.sleep(100)
    mx.eval(inverse)


def test_an_error_that_the_probe_takes_is_never_missed(tmp_path):
    for outcome in cluster.outcomes(2, cluster.call(idle_on_an_error), tmp_path):
        assert outcome.status == EXIT_STATUS
        assert "LU factorization failed" in outcome.output


def wait_for_a_signal():
    job = Job(timeout=5)
    Path("ready").touch()
    if this_rank():
        wait_until(Path("go").exists)
    job.step()


@pytest.mark.slow
def test_ranks_that_are_suspended_together_go_on(tmp_path):
    with cluster.Ranks(2, cluster.call(wait_for_a_signal), tmp_path, env=NO_KERNELS) as ranks:
        wait_until(lambda: len(list(tmp_path.glob("rank*/ready"))) == 2)
        time.sleep(0.5)
        for process in ranks.processes:
            process.send_signal(signal.SIGSTOP)
        time.sleep(5.5)
        for process in ranks.processes:
            process.send_signal(signal.SIGCONT)
        time.sleep(0.5)
        (tmp_path / "rank1/go").touch()
        assert [outcome.status for outcome in ranks.wait(120)] == [0, 0]


def start_alone(rank):
    if int(os.environ["MLX_RANK"]) == rank:
        Job(timeout=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "words"), [(0, "_wait_for_all_ranks_to_start"), (1, "Rank 1 cannot join the others")]
)
def test_a_rank_that_never_starts_ends_the_others(rank, words, tmp_path):
    waiting = cluster.outcomes(2, cluster.call(start_alone, rank), tmp_path)[rank]
    assert waiting.status != 0
    assert words in waiting.output
