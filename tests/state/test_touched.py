"""A model's file may get a new time while frozen weights are read from it, but no new values."""

import os

import mlx.core as mx
import mlx.optimizers as optim
import pytest

from tests.support import models
from tests.support.loops import Loop
from tests.support.parity import assert_same_run


def stepped(stage, path):
    model = models.Net()
    model.save_weights(str(path))
    model.load_weights(str(path))
    for block in model.blocks:
        block.freeze()
    loop = Loop(optim.SGD(0.1), stage, model=model, offload="frozen", offload_dir=path.parent)
    loop.step(0)
    return loop


def touch(path):
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))


def test_training_and_saving_go_on_after_a_touch(tmp_path):
    def run(stage):
        loop = stepped(stage, path := tmp_path / f"model{stage}.safetensors")
        touch(path)
        loop.step(1)
        touch(path)
        if stage:
            loop.optimizer.save_trainable_weights(tmp_path / "adapters")
        return loop.result()

    got = run(3)
    assert_same_run(got, run(0))
    saved = mx.load(str(tmp_path / "adapters.safetensors"))
    assert {k: v.tolist() for k, v in saved.items()} == {
        k: v.tolist() for k, v in got.weights.items()
    }


def test_one_changed_bit_of_a_frozen_weight_is_still_refused(tmp_path):
    loop = stepped(3, path := tmp_path / "model.safetensors")
    weight = models.as_numpy(models.Net().blocks[1].layers[1].weight).tobytes()
    last = path.read_bytes().index(weight) + len(weight) - 1
    with open(path, "r+b") as file:
        file.seek(last)
        file.write(bytes([weight[-1] ^ 1]))
    touch(path)
    with pytest.raises(OSError, match=r"model\.safetensors changed while"):
        loop.optimizer.save_trainable_weights(tmp_path / "adapters")
