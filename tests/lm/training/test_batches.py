"""With a loss or batches of the caller's own, `sharded_lm.train` takes batches as they come."""

import json
import sys
from functools import partial

import mlx.optimizers as optim
import numpy as np
import pytest
from mlx_lm.tuner import trainer

import sharded_lm
from sharded_optim import ClusterError, ShardedOptimizer
from sharded_optim.testing import run_ranks
from tests.support import cluster, models, textbook
from tests.support.parity import assert_same_run, assert_same_weights, read_files, trainer_run
from tests.support.tiny_model import DATA

ROWS = [{"prompt": "Explain the lamp.", "completion": "Fog" + "!" * n} for n in range(3)]
LONG = {"prompt": "lamp " * 100, "completion": "Fog"}
MASKED = "--mask-prompt --max-seq-length 64 --fine-tune-type full"


def folder_of(rows, folder):
    folder.mkdir()
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def weights(folder, name="adapters.safetensors"):
    return read_files(folder)[name][1]


def own_batches(**options):
    return trainer.iterate_batches(**options)


def own_loss(*arguments):
    return trainer.default_loss(*arguments)


with_own_batches = partial(sharded_lm.train, iterate_batches=own_batches)


@pytest.mark.parametrize("own", [{"loss": own_loss}, {"iterate_batches": own_batches}])
def test_losses_and_files_are_stocks(own, tmp_path):
    """Three batches an epoch, so that shuffles fall between validations."""

    def run(stage, train=None):
        args = {"data": models.rows(6), "batch_size": 2, "iters": 7, "grad_accumulation_steps": 2}
        folder = tmp_path / str(stage)
        return trainer_run(models.llama(2), optim.SGD(0.1), stage, folder, train=train, **args)

    wanted = run_ranks(2, lambda _: run(0))
    assert_same_run(run_ranks(2, lambda _: run(3, partial(sharded_lm.train, **own)))[0], wanted[0])


@pytest.mark.parametrize(("accumulation", "iters"), [(1, 4), (2, 4)])
def test_a_batch_with_no_target_counts_for_nothing(accumulation, iters, tmp_path):
    def run(rows, folder, **args):
        optimizer = optim.SGD(0.1, weight_decay=0.5)
        args |= {"data": rows, "train": with_own_batches, "val_batches": -1}
        return trainer_run(models.llama(layers=2), optimizer, 3, tmp_path / folder, **args)

    row = models.rows(1)[0]
    want = run([row], "want", iters=2)
    got = run([row, (row[0], 1000)], "got", iters=iters, grad_accumulation_steps=accumulation)
    assert (got.optimizer.step.item(), got.optimizer.skipped_steps) == (2, 0)
    assert_same_weights(got.weights, want.weights, want.start)
    assert got.losses[0] == pytest.approx(want.losses[0])  # Of the first validation.


@pytest.mark.long
@pytest.mark.parametrize(("shares", "stage"), [([1, 3], 3), ([3, 1, 1], 1)])
def test_row_shares_give_the_update_of_the_whole_batch_on_one_machine(shares, stage, tmp_path):
    def run(stage, folder, train=None):
        keywords = {"batch_size": sum(shares), "grad_accumulation_steps": 2, "train": train}
        rows = [(tokens, index % 4) for index, (tokens, _) in enumerate(models.rows(longest=50))]
        return trainer_run(
            models.llama(layers=2), optim.SGD(0.1), stage, folder, data=rows, **keywords
        )

    def with_shares(*args, **keywords):
        sharded_lm.train(*args, **keywords, loss=own_loss, row_shares=shares)

    (want,) = run_ranks(1, lambda _: run(0, tmp_path / "want"))
    assert_same_run(run_ranks(len(shares), lambda _: run(stage, tmp_path, with_shares))[0], want)


def test_row_shares_need_one_order_of_the_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def rank(group):
        model = models.llama(layers=2)
        np.random.seed(group.rank())
        with_own_batches(
            model, ShardedOptimizer(optim.SGD(0.1), model), models.rows(), row_shares=[1, 3]
        )

    with pytest.raises(ClusterError, match="differ in the seed"):
        run_ranks(2, rank)


@pytest.mark.slow
def test_the_compiled_command_takes_both_kinds_of_shares(command, model, tmp_path, capsys):
    flags = "--fine-tune-type full --batch-size 3 --iters 2 --test --max-seq-length 33"
    start, want, _ = textbook.command(command.argv(flags))
    command(flags)
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "Test loss" in line]
    flags += " --train --num-layers -1 --optimizer sgd --learning-rate 0.05 --val-batches 1"
    argv = [sys.executable, "-m", "sharded_lm.lora", "--model", model, "--data", DATA]
    argv += [*flags.split(), "--row-shares", "1,2", "--shares", "3,1"]
    first, second = cluster.succeed(2, argv, tmp_path)
    assert line in first.output and second.output == ""
    assert_same_weights(weights(tmp_path / "rank0/adapters"), want, start)
