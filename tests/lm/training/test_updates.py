"""An update is a set of rows. Its loss is the mean over their targets, however it is laid out."""

import json

import mlx.core as mx
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx_lm import load
from mlx_lm.tuner import trainer

import sharded_lm
from sharded_lm import plan
from sharded_lm.compat import recomputation
from sharded_lm.inputs import data
from sharded_lm.inputs.errors import InputError
from sharded_lm.inputs.options import parse
from sharded_lm.rows.split import load_splits
from sharded_optim import ClusterError, ShardedOptimizer
from sharded_optim.testing import run_ranks
from tests.lm.training.test_batches import LONG, MASKED, ROWS, folder_of, weights
from tests.lm.training.test_resume import metrics
from tests.support import models, textbook
from tests.support.marks import slow
from tests.support.parity import assert_same_weights, trainer_run
from tests.support.planning import peak
from tests.support.tiny_model import write_model

FULL = "--fine-tune-type full"


@pytest.fixture(autouse=True)
def uncompiled(compiling):
    mx.disable_compile()


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    """Eleven rows of 3 to 70 tokens, in all three splits."""
    rows = [{"text": "The amber lamp. " * (n * n % 11) + "Fog" + "!" * n} for n in range(11)]
    folder = folder_of(rows, tmp_path_factory.mktemp("texts") / "data")
    for split in ("valid", "test"):
        (folder / f"{split}.jsonl").write_text((folder / "train.jsonl").read_text())
    return folder


def split(size, accumulation, updates=None):
    iters = f"--iters {updates * accumulation}" if updates else "--epochs 2"
    return f"{FULL} --batch-size {size} --grad-accumulation-steps {accumulation} {iters}"


@pytest.mark.parametrize(
    ("size", "accumulation", "ranks", "more"),
    [
        (8, 1, 1, ""),
        (1, 8, 1, "--zero-stage 1"),
        (8, 1, 3, ""),
        slow(1, 8, 3, "--zero-stage 2"),
        slow(4, 2, 3, "--zero-stage 1"),
        (2, 4, 2, "--row-shares 1,3 --tile-tokens 64"),
    ],
)
def test_every_layout_gives_the_textbooks_weights_and_losses(
    size, accumulation, ranks, more, command, texts
):
    """Two epochs of eleven rows end in an update of six."""
    flags = f"{split(size, accumulation)} --steps-per-report {accumulation} {more}"
    out = command(flags, ranks=ranks, data=texts)
    start, want, losses = textbook.command(command.argv(split(8, 1), data=texts))
    assert_same_weights(weights(out), want, start)
    assert [row["loss"] for row in metrics(out)] == pytest.approx(losses, rel=1e-4)


def test_the_comparison_notices_stocks_loss(command, texts):
    flags = f"{FULL} --batch-size 11 --iters 1"
    start, want, _ = textbook.command(command.argv(flags, data=texts))
    with pytest.raises(AssertionError):
        assert_same_weights(weights(command(f"{flags} --zero-stage 0", data=texts)), want, start)


@pytest.mark.parametrize(
    ("first", "second", "ranks"), [((8, 1), (1, 8), (1, 1)), ((2, 4), (8, 1), (1, 3))]
)
def test_a_run_resumes_with_another_split_or_on_other_ranks(first, second, ranks, command, texts):
    command(split(*first, updates=1), ranks=ranks[0], data=texts)
    command(f"{split(*second, updates=2)} --resume", ranks=ranks[1], data=texts)
    out = command(f"{split(*first, updates=3)} --resume", data=texts)
    start, want, _ = textbook.command(command.argv(split(8, 1, updates=3), data=texts))
    assert_same_weights(weights(out), want, start)
    assert not list(out.glob("earlier*"))


def test_validation_and_the_test_take_every_row_of_a_split_below_the_batch(command, texts, model):
    flags = "--batch-size 16 --iters 1 --learning-rate 0 --val-batches 25 --test"
    (row,) = metrics(command(flags, ranks=3, data=texts))
    want = textbook.mean_loss(load(str(model))[0], textbook.text_rows(model, texts / "test.jsonl"))
    assert [row["val_loss"], row["test_loss"]] == pytest.approx([want, want], rel=1e-5)


def rows_of(argv):
    """As the command reads them. tests/lm/rows holds that to be right."""
    args = parse(argv)
    args.train_on = "last_reply" if args.mask_prompt else args.train_on
    train = load_splits(args, data.read(args), load(args.model, lazy=True)[1], None)[0]
    return [train[index].sequences for index in range(len(train))]


def test_rows_of_no_sequence_or_of_several_are_still_rows(command, tmp_path):
    model = write_model(tmp_path / "rewriting", num_hidden_layers=2)
    config = json.loads((model / "tokenizer_config.json").read_text())
    config["chat_template"] = config["chat_template"].replace(
        "{{ m.content }}", "{{ '!' if loop.last and m.role == 'assistant' }}{{ m.content }}"
    )
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    turn = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Fog"}]
    chats = [turn * 4, turn, [turn[0], turn[1] | {"weight": 0}], turn * 2, turn]
    folder = folder_of([{"messages": chat} for chat in chats], tmp_path / "data")
    flags = f"{FULL} --model {model} --train-on replies --batch-size 2 --iters 4"
    rows = rows_of(command.argv(flags, data=folder))
    assert list(map(len, rows)) == [4, 1, 0, 2, 1]
    args, plain, optimizer = textbook.set_up_as(command.argv(flags, data=folder))
    start = models.weights_of(plain)
    updates = [
        [(s.tokens.tolist(), s.is_target.tolist()) for row in update for s in row]
        for update in textbook.updates_for(args, rows)
    ]
    textbook.train(plain, optimizer, updates)
    got = weights(command(flags, ranks=2, data=folder))
    assert_same_weights(got, models.weights_of(plain), start)


def test_an_update_with_no_target_is_not_made(command, tmp_path):
    flags = f"{MASKED} --batch-size 1 --optimizer adamw --learning-rate 0.01 --epochs 2"
    got = command(flags, "got", data=folder_of([ROWS[0], LONG], tmp_path / "two"))
    want = command(flags, "want", data=folder_of([ROWS[0]], tmp_path / "one"))
    assert all((weights(got)[name] == value).all() for name, value in weights(want).items())
    assert sum(row["loss"] is None for row in metrics(got)) == 2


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


@pytest.mark.parametrize(("stage", "ranks"), [(0, 1), (0, 2), (3, 2)])
def test_train_gives_the_textbooks_weights_with_any_optimizer(stage, ranks, tmp_path):
    rows = [(tokens, len(tokens) // 3) for tokens, _ in models.rows(7)]
    args = {"batch_size": 3, "grad_accumulation_steps": 2, "iters": 4, "val_batches": -1}

    def on_a_rank(_):
        model = models.llama(2)
        return trainer_run(
            model, optim.SGD(0.1), stage, tmp_path, train=sharded_lm.train, data=rows, **args
        )

    got, plain = run_ranks(ranks, on_a_rank)[0], models.llama(2)
    assert got.losses[0] == pytest.approx(textbook.mean_loss(plain, textbook.from_offsets(rows)))
    updates = textbook.updates_of(textbook.from_offsets(rows), 6, count=2)
    textbook.train(plain, optim.SGD(0.1), updates)
    assert_same_weights(got.weights, models.weights_of(plain), got.start)


def test_ranks_with_other_rows_are_refused(tmp_path):
    def on_a_rank(group):
        model, args = models.llama(1), trainer.TrainingArgs(adapter_file=tmp_path / "adapters")
        optimizer = ShardedOptimizer(optim.SGD(0.1), model)
        sharded_lm.train(model, optimizer, models.rows(seed=group.rank()), args=args)

    with pytest.raises(ClusterError, match="differ in the hash of their rows"):
        run_ranks(2, on_a_rank)


def with_dropout(stage, folder, checkpointed, **keywords):
    model = models.tuned(models.llama(2), "lora", dropout=0.4)
    args = {"train": sharded_lm.train, "iters": 3, "batch_size": 2, "keywords": keywords}
    folder /= str(checkpointed)
    return trainer_run(model, optim.SGD(0.5), stage, folder, grad_checkpoint=checkpointed, **args)


@pytest.mark.parametrize(
    ("stage", "compiled"), [(0, False), (1, False), (3, False), slow(2, True), slow(3, True)]
)
def test_recomputation_uses_forwards_dropout_masks(stage, compiled, tmp_path):
    if compiled:
        mx.enable_compile()
    got, want = (with_dropout(stage, tmp_path, checkpointed) for checkpointed in (True, False))
    assert_same_weights(got.weights, want.weights, want.start)


def test_the_comparison_notices_new_masks(tmp_path, monkeypatch):
    monkeypatch.setattr(recomputation, "drawing_from", lambda _: np.errstate())
    got, want = (with_dropout(3, tmp_path, checkpointed) for checkpointed in (True, False))
    with pytest.raises(AssertionError):
        assert_same_weights(got.weights, want.weights, want.start)


@pytest.mark.long
def test_the_automatic_choice_takes_leaner_passes_with_the_same_result(command, tmp_path, capsys):
    rows = [{"text": f"{'~^|' * (40 - n)} {n}"} for n in range(4)]
    flags = f"{FULL} --batch-size 4 --iters 1 --learning-rate 1"
    folder = folder_of(rows, tmp_path / "data")
    leanest = plan.parse(command.argv(f"{flags} --ranks 1 --grad-checkpoint", data=folder))
    budget = round(1.12 * peak(leanest, 2, micro_batch=1).total)
    out = command(
        f"{flags} --zero-stage auto --tile-tokens 0 --memory-budget {budget}", data=folder
    )
    said = capsys.readouterr().out
    assert "a pass takes 1 row" in said and "computed again in backward" in said
    start, want, _ = textbook.command(command.argv(flags, data=folder))
    assert_same_weights(weights(out), want, start)
