"""What offloading relies on in MLX is probed, and has an error or a fallback if it changes."""

import re

import mlx.core as mx
import mlx.optimizers as optim
import pytest

from sharded_optim import ShardedOptimizer
from sharded_optim.compat import capture, probes
from sharded_optim.compat.transforms import compile_is_on
from tests.support import models
from tests.support.cluster import ROOT
from tests.support.parity import assert_same_run, trainer_run


def test_a_compiled_step_can_be_given_reads():
    assert capture.supplies_compile_alone()


def test_an_array_whose_memory_cannot_be_written_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(probes, "writable", lambda array: array.tolist())
    with pytest.raises(RuntimeError, match="`writable` relies on"):
        ShardedOptimizer(optim.SGD(0.1), models.Net(), offload="all", offload_dir=tmp_path)


def no_marks():
    return {walk: set() for walk in capture._Walk}


def no_walks():
    raise LookupError


@pytest.mark.parametrize("marks", [no_marks, no_walks])
def test_where_the_walks_cannot_be_told_apart_it_trains_uncompiled(marks, monkeypatch, tmp_path):
    def run(stage, **keywords):
        model, folder = models.tuned(models.llama(2), "lora"), tmp_path / str(stage)
        data = models.rows(longest=20)
        return trainer_run(model, optim.SGD(0.1), stage, folder, keywords=keywords, data=data)

    mx.disable_compile()
    want = run(0)
    mx.enable_compile()
    monkeypatch.setattr(capture, "_marks", marks)
    with pytest.warns(RuntimeWarning, match="mx.compile is off until"):
        got = run(3, offload="frozen", offload_dir=tmp_path)
    assert_same_run(got, want)
    assert not compile_is_on()
    got.optimizer.unshard()
    assert compile_is_on()


@pytest.mark.parametrize("folder", ["gather", "update", "distributed"])
def test_the_rest_of_the_core_does_not_mention_the_disk(folder):
    paths = list((ROOT / "sharded_optim" / folder).glob("*.py"))
    assert paths
    for path in paths:
        assert not re.search("disk|offload|spill", path.read_text(), re.IGNORECASE), path
