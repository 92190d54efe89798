"""Micro-batches with no target, and row shares."""

import json
import sys
import tempfile

import mlx.optimizers as optim
import numpy as np
import pytest

import sharded_lm
from sharded_lm.inputs.checks import rows_by_rank
from sharded_lm.inputs.errors import InputError
from sharded_optim import ClusterError, ShardedOptimizer
from sharded_optim.testing import run_ranks
from tests.lm.training.test_resume import metrics
from tests.support import cluster, models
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


@pytest.mark.parametrize(("ranks", "stage"), [(1, 3), (2, 3), (2, 1)])
def test_a_micro_batch_with_no_target_counts_for_nothing(
    ranks, stage, command, model, tmp_path, capsys
):
    sizes = f"--batch-size {ranks} --grad-accumulation-steps {4 // ranks} --iters {8 // ranks}"
    sizes += f" --steps-per-report {4 // ranks} --zero-stage {stage}"
    got = command(f"{MASKED} {sizes}", "got", ranks, folder_of([*ROWS, LONG], tmp_path / "four"))
    assert "rows with no target so far: 1." in capsys.readouterr().out
    sizes = "--batch-size 1 --grad-accumulation-steps 3 --iters 6 --zero-stage 0"
    want = command(f"{MASKED} {sizes}", "want", 1, folder_of(ROWS, tmp_path / "three"))
    assert_same_weights(weights(got), weights(want), weights(model, "model.safetensors"))
    sizes = sizes.replace("--zero-stage 0", "--steps-per-report 3")
    reported = metrics(command(f"{MASKED} {sizes}", "reported", 1, tmp_path / "three"))
    for key in ("loss", "grad_norm"):
        assert [r[key] for r in metrics(got)] == pytest.approx([r[key] for r in reported], 1e-4)


def test_an_update_with_no_target_is_not_made():
    def run(rows, iters, folder):
        optimizer = optim.AdamW(0.01, weight_decay=0.5)
        keywords = {"data": rows, "iters": iters, "train": sharded_lm.train, "val_batches": -1}
        return trainer_run(models.llama(layers=2), optimizer, 3, folder, **keywords)

    row = models.rows(1)[0]
    with tempfile.TemporaryDirectory() as folder:
        want = run([row], 2, f"{folder}/want")
        got = run([row, (row[0], 1000)], 4, f"{folder}/got")
    assert (got.optimizer.step.item(), got.optimizer.skipped_steps) == (2, 0)
    assert_same_weights(got.weights, want.weights, want.start)
    assert got.losses[0] == pytest.approx(want.losses[0])  # Of the first validation.


@pytest.mark.parametrize(
    ("rows", "more", "why"),
    [([LONG], "", "no row had a target"), (ROWS, "--grad-accumulation-steps 3", "make no update")],
)
def test_a_run_with_no_update_fails_and_says_why(rows, more, why, command, tmp_path):
    with pytest.raises(InputError, match=why):
        command(f"{MASKED} --batch-size 1 --iters 2 {more}", data=folder_of(rows, tmp_path / "d"))
    with pytest.raises(InputError, match=why):
        command(f"{MASKED} --batch-size 1 --iters 2 --resume {more}", data=tmp_path / "d")
    assert not list(tmp_path.glob("out/*.safetensors"))


@pytest.mark.parametrize(
    ("size", "shares", "rows"),
    [
        (4, [1, 3], [1, 3]),
        (5, [1, 1], [3, 2]),
        (3, [1, 1, 100], [1, 1, 1]),
        (8, [5, 1, 2], [5, 1, 2]),
    ],
)
def test_rows_follow_the_shares(size, shares, rows):
    assert rows_by_rank(size, len(shares), shares) == rows


@pytest.mark.parametrize(("shares", "stage"), [([1, 3], 3), ([3, 1, 1], 1)])
def test_row_shares_give_the_update_of_the_whole_batch_on_one_machine(shares, stage, tmp_path):
    def run(stage, folder, train=None):
        keywords = {"batch_size": sum(shares), "grad_accumulation_steps": 2, "train": train}
        rows = [(tokens, index % 4) for index, (tokens, _) in enumerate(models.rows(longest=50))]
        return trainer_run(
            models.llama(layers=2), optim.SGD(0.1), stage, folder, data=rows, **keywords
        )

    def with_shares(*args, **keywords):
        sharded_lm.train(*args, **keywords, row_shares=shares)

    (want,) = run_ranks(1, lambda _: run(0, tmp_path / "want"))
    assert_same_run(run_ranks(len(shares), lambda _: run(stage, tmp_path, with_shares))[0], want)


def test_row_shares_need_one_order_of_the_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def rank(group):
        model = models.llama(layers=2)
        np.random.seed(group.rank())
        sharded_lm.train(
            model, ShardedOptimizer(optim.SGD(0.1), model), models.rows(), row_shares=[1, 3]
        )

    with pytest.raises(ClusterError, match="differ in the seed"):
        run_ranks(2, rank)


@pytest.mark.slow
def test_the_compiled_command_takes_both_kinds_of_shares(command, model, tmp_path, capsys):
    flags = "--fine-tune-type full --batch-size 3 --iters 2 --test --max-seq-length 33"
    want = command(f"{flags} --zero-stage 0", "want")
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "Test loss" in line]
    flags += " --train --num-layers -1 --optimizer sgd --learning-rate 0.05 --val-batches 1"
    argv = [sys.executable, "-m", "sharded_lm.lora", "--model", model, "--data", DATA]
    argv += [*flags.split(), "--row-shares", "1,2", "--shares", "3,1"]
    first, second = cluster.succeed(2, argv, tmp_path)
    assert line in first.output and second.output == ""
    start = weights(model, "model.safetensors")
    assert_same_weights(weights(tmp_path / "rank0/adapters"), weights(want), start)
