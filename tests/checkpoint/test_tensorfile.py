"""`save_trainable_weights` streams an ordinary safetensors file, whole or not at all."""

import errno
import os

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
import safetensors.numpy
from mlx.utils import tree_flatten

from sharded_optim import ClusterError, ShardedOptimizer
from sharded_optim.checkpoint import tensorfile
from sharded_optim.layout import pieces
from sharded_optim.state import progress
from sharded_optim.testing import run_ranks
from tests.support import models
from tests.support.checkpoints import Bigram, Session, listing, on_every_rank, raw


def mixed():
    model = models.Net()
    model.first.set_dtype(mx.bfloat16)
    model.blocks[0].freeze()
    return model


@pytest.mark.parametrize(("ranks", "stage"), [(1, 3), (2, 1), (3, 2), (3, 3)])
@pytest.mark.parametrize("piece", [7, 2**23])
@pytest.mark.parametrize("make", [mixed, Bigram])
def test_saved_file_equals_mlxs_own(make, piece, ranks, stage, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", piece)
    mx.save_safetensors(str(tmp_path / "want"), dict(tree_flatten(make().trainable_parameters())))

    def rank(group):
        optimizer = ShardedOptimizer(optim.SGD(0.1), make(), stage=stage)
        optimizer.save_trainable_weights(tmp_path / f"rank{group.rank()}" / "got")

    run_ranks(ranks, rank, backend="jaccl")
    assert listing(tmp_path) == ["rank0", "want.safetensors"]
    assert listing(tmp_path / "rank0") == ["got.safetensors"]
    assert raw(tmp_path / "rank0/got.safetensors") == raw(tmp_path / "want.safetensors")


def test_the_safetensors_package_reads_trained_weights(tmp_path):
    def rank(_):
        session = Session(optim.SGD(0.1)).train(0)
        session.optimizer.save_trainable_weights(tmp_path / "got.safetensors")
        return session.weights()

    want = run_ranks(2, rank)[1]
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "got.safetensors"), want)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_change_inside_gathered_is_saved_from_there(stage, tmp_path):
    def rank(_):
        session = Session(optim.SGD(0.1), stage, mixed())
        with session.optimizer.gathered():
            session.model.first.bias = mx.full(13, 3.0, mx.bfloat16)
            session.optimizer.save_trainable_weights(tmp_path / "got")

    run_ranks(2, rank)
    assert mx.load(str(tmp_path / "got.safetensors"))["first.bias"].tolist() == [3.0] * 13


def test_data_is_synced_before_the_rename_and_the_folder_after(tmp_path, monkeypatch):
    path, events = tmp_path / "got.safetensors", []
    optimizer = Session(optim.SGD(0.1)).optimizer
    monkeypatch.setattr(os, "fsync", lambda fd: events.append((os.fstat(fd), path.exists())))
    optimizer.save_trainable_weights(path)
    (file, visible_before), (folder, visible_after) = events
    assert (file.st_ino, file.st_size) == (path.stat().st_ino, path.stat().st_size)
    assert folder.st_ino == tmp_path.stat().st_ino
    assert (visible_before, visible_after) == (False, True)


def test_a_disk_that_fills_midway_fails_all_ranks_and_keeps_the_old_file(tmp_path, monkeypatch):
    path, room = tmp_path / "got.safetensors", [3]
    path.write_text("old")

    def fsync(_):
        room[0] -= 1
        if room[0] == 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def rank(_):
        optimizer = Session(optim.SGD(0.1)).optimizer
        message = on_every_rank(
            (OSError, ClusterError), lambda: optimizer.save_trainable_weights(path)
        )
        assert path.read_text() == "old"
        optimizer.save_trainable_weights(tmp_path / "later")
        return message

    monkeypatch.setattr(tensorfile, "_SYNC_BYTES", 200)
    monkeypatch.setattr(os, "fsync", fsync)
    for message in run_ranks(3, rank):
        assert f"Rank 0 cannot write {path}: No space left on device" in message
    assert listing(tmp_path) == ["got.safetensors", "later.safetensors"]


def test_a_folder_in_the_way_is_named(tmp_path):
    (tmp_path / "got.safetensors").mkdir()
    with pytest.raises(OSError, match=r"cannot write .*got\.safetensors: Is a directory"):
        Session(optim.SGD(0.1)).optimizer.save_trainable_weights(tmp_path / "got")


def test_progress_rises_from_nothing_to_all(tmp_path):
    optimizer, heard = Session(optim.SGD(0.1), model=nn.Linear(5, 3)).optimizer, []
    token = progress.listener.set(lambda *report: heard.append(report))
    try:
        optimizer.save_trainable_weights(tmp_path / "got")
    finally:
        progress.listener.reset(token)
    assert heard == [("save", 0), ("save", 0.5), ("save", 1)]
