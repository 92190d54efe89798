"""A backend that gives wrong values is found before it trains anything."""

import contextlib
import warnings
from unittest import mock

import mlx.core as mx
import pytest

from sharded_optim import ClusterError
from sharded_optim.distributed import selftest
from sharded_optim.distributed.cluster import Cluster
from sharded_optim.testing import run_ranks
from tests.distributed.common import Job, failure_of
from tests.support import models, parity


def spoil(group, operation, damage, when=lambda x: True):
    """Make this rank's double return damaged results of one operation."""
    collective, recv = group.collective, group.recv

    def result(name, x):
        return damage(x) if name == operation and when(x) else x

    group.collective = lambda name, x: result(name, collective(name, x))
    group.recv = lambda *args: result("recv", recv(*args))


@pytest.fixture(autouse=True)
def whole_self_test(monkeypatch, real_self_test_lengths):
    monkeypatch.setattr(selftest, "_LENGTHS", real_self_test_lengths)


def one_element(x):
    return x.at[x.size // 3].add(1)


def floats(x):
    return x.dtype == mx.float32


@contextlib.contextmanager
def recorded():
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in caught]


CORRUPTIONS = {
    "one element of long messages": (one_element, lambda x: x.size > 100_000),
    "ranks out of order": (lambda x: mx.roll(x, x.size // 3), floats),
    "positions out of order": (lambda x: x.reshape(3, -1)[:, ::-1].reshape(-1), floats),
    "bfloat16 only": (mx.zeros_like, lambda x: x.dtype == mx.bfloat16),
}


@pytest.mark.parametrize(("damage", "when"), CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_a_corrupt_gather_on_one_rank_stops_all(damage, when):
    def play(group):
        if group.rank() == 1:
            spoil(group, "all_gather", damage, when)
        return failure_of(Job)

    for told in run_ranks(3, play, backend="jaccl"):
        assert "jaccl backend failed the self-test: all_gather gave wrong values on rank 1" in told


@pytest.mark.parametrize("when", [lambda x: True, lambda x: x.dtype == mx.uint8])
def test_a_gather_that_corrupts_even_the_meetings_stops_all(when):
    def play(group):
        spoil(group, "all_gather", mx.zeros_like, when)
        return failure_of(Job)

    for told in run_ranks(2, play):
        assert told.startswith("ClusterError") and "corrupt" in told


def test_a_wrong_all_sum_stops_all():
    """The trainer averages with it, even where we use it for nothing."""

    def play(group):
        spoil(group, "all_sum", one_element, floats)
        return failure_of(Job)

    for told in run_ranks(2, play):
        assert "failed the self-test" in told


@pytest.mark.parametrize(
    ("backend", "operation"), [("jaccl", "sum_scatter"), ("nccl", "sum_scatter"), ("ring", "recv")]
)
def test_a_wrong_fast_reduce_scatter_falls_back_and_says_so(backend, operation):
    def play(group, stage):
        if group.rank() == 2:
            spoil(group, operation, one_element)
        return parity.loop_run(models.Net(), parity.OPTIMIZERS["sgd"](), stage)

    with recorded() as messages:
        runs = run_ranks(3, lambda group: play(group, 3), backend=backend)
    assert sum("Falling back to all_sum" in message for message in messages) == 3
    for got, want in zip(runs, run_ranks(3, lambda group: play(group, 0))):
        parity.assert_same_run(got, want)


def test_a_corrupt_link_is_never_used_again():
    def play(group):
        cluster = Cluster(group, 60)
        with mock.patch.object(group, "collective", lambda _, x: mx.zeros(2 * x.size, x.dtype)):
            first = failure_of(cluster.meet, "a step")
        assert "corrupts data" in first
        with pytest.raises(ClusterError, match="cannot go on to a save after an earlier fault"):
            cluster.meet("a save")

    run_ranks(2, play)


@pytest.mark.parametrize(("value", "count"), [("1", 2), ("0", 0)])
def test_fast_synch_is_warned_of(value, count, monkeypatch):
    monkeypatch.setenv("MLX_METAL_FAST_SYNCH", value)
    with recorded() as messages:
        run_ranks(2, lambda group: Job().steps)
    assert sum("MLX_METAL_FAST_SYNCH is set" in message for message in messages) == count
