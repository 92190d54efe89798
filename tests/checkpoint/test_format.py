"""Every release reads version 1. Never write the fixture again: add one for a new version.

It is what `train(folder, 2)` left on two ranks at stage 3.
"""

import hashlib
import json
import shutil
from pathlib import Path

import mlx.core as mx
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx_lm.tuner.trainer import TrainingArgs, default_loss

import sharded_lm
from sharded_optim import ShardedOptimizer
from sharded_optim.testing import run_ranks
from tests.support import models
from tests.support.checkpoints import Bigram, contents, tensor_file

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint-v1"
ROWS = [([(row * place + row // 2) % 5 for place in range(4 + row)], 0) for row in range(6)]


def adamw():
    return optim.AdamW(optim.linear_schedule(0.125, 0.0, 8))


def stocks_loss(*arguments):
    """As a caller's own, so that batches and targets are those that the fixture had."""
    return default_loss(*arguments)


def train(folder, iters, seed=0, resume=False):
    def rank(_):
        model = Bigram()
        optimizer = ShardedOptimizer(adamw(), model)
        args = TrainingArgs(batch_size=2, iters=iters, adapter_file=folder / "adapters.safetensors")
        np.random.seed(seed)
        mx.random.seed(seed)
        sharded_lm.train(model, optimizer, ROWS, None, args, stocks_loss, resume=resume)

    run_ranks(2, rank)


@pytest.mark.parametrize(("ranks", "stage"), [(1, 1), (3, 3)])
def test_version_1_loads(ranks, stage, tmp_path):
    def rank(_):
        model = Bigram()
        optimizer = ShardedOptimizer(adamw(), model, stage=stage)
        assert optimizer.load_checkpoint(FIXTURE)["sharded_lm"]["iteration"] == 2
        assert (optimizer.step.item(), optimizer.learning_rate.item()) == (2, 0.109375)
        optimizer.save_checkpoint(tmp_path)
        with optimizer.gathered():
            assert model.head.bias.tolist() == [
                0.099609375,
                -0.3125,
                0.388671875,
                -0.1572265625,
                -0.15234375,
            ]
            assert model.first.weight[0].tolist() == [
                0.15401893854141235,
                -0.5659965872764587,
                -1.0855917930603027,
            ]

    run_ranks(ranks, rank)
    again = mx.load(str(tensor_file(tmp_path)))
    assert again["master/head.bias"][0].item() == 0.09974667429924011
    assert again["state/head.bias/m"][0].item() == -0.015683593228459358
    assert again["state/second.weight/v"][2, 1].item() == 2.2678974346490577e-05
    assert contents(tmp_path) == contents(FIXTURE)


def test_a_version_1_run_resumes_in_its_place(tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "resumed/checkpoints/0000002")
    train(tmp_path / "resumed", 5, seed=1, resume=True)
    train(tmp_path / "straight", 5)
    got, want = (
        mx.load(str(tensor_file(tmp_path / name / "checkpoints/0000005")))
        for name in ("resumed", "straight")
    )
    for name in want:
        # Another machine wrote the first two steps, and may have rounded otherwise.
        np.testing.assert_allclose(*map(models.as_numpy, (got[name], want[name])), 1e-2, 1e-4)


def test_the_checksums_are_as_the_docs_say():
    text = (FIXTURE / "checkpoint.json").read_bytes()
    fields, data = json.loads(text), tensor_file(FIXTURE).read_bytes()
    blanked = text.replace(fields["manifest_sha256"].encode(), b"0" * 64, 1)
    assert fields["manifest_sha256"] == hashlib.sha256(blanked).hexdigest()
    assert fields["tensors"]["sha256"] == hashlib.sha256(data).hexdigest()
    assert (fields["version"], fields["tensors"]["bytes"]) == (1, len(data))
