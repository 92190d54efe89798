"""`objective: dpo` gives the weights of a plain loop with a second, frozen model."""

import json
import math
import re

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm import load

from sharded_lm import lora
from sharded_lm.inputs.errors import InputError
from sharded_lm.training import plot, reference
from sharded_optim import CheckpointError
from sharded_optim.testing import run_ranks
from tests.lm.test_combinations import ASSISTANT, TEMPLATE, USER
from tests.lm.training.test_batches import weights
from tests.lm.training.test_resume import metrics
from tests.support import models, textbook
from tests.support.marks import slow
from tests.support.parity import assert_same_weights
from tests.zoo.folders import write_zoo_model

# A prompt, a chosen and a rejected answer, as words. Two answers may start alike.
PAIRS = [
    ([5 + (n * 7 + i) % 50 for i in range(6 + 9 * n)], [9, 10 + n, 11], [9, *range(20, 22 + 3 * n)])
    for n in range(5)
]


def text(words):
    return " ".join(f"w{word}" for word in words)


def said_by(role, words):
    return [{"role": role, "content": text(words)}]


FORMS = {
    "text": lambda p, c, r: {"prompt": text(p), "chosen": text(c), "rejected": text(r)},
    "messages": lambda p, c, r: {
        "prompt": said_by("user", p),
        "chosen": said_by("assistant", c),
        "rejected": said_by("assistant", r),
    },
    "no prompt": lambda p, c, r: {
        "Chosen": said_by("user", p) + said_by("assistant", c),
        "Rejected": said_by("user", p) + said_by("assistant", r),
    },
    "the prompt twice": lambda p, c, r: FORMS["no prompt"](p, c, r) | {"prompt": text(p)},
}


@pytest.fixture
def job(tmp_path):
    write_zoo_model(tmp_path / "model", "llama", template=TEMPLATE)
    mx.disable_compile()

    def argv(more=""):
        flags = f"--model {tmp_path / 'model'} --data {tmp_path} --adapter-path {tmp_path / 'out'}"
        flags += " --train --objective dpo --dpo-beta 0.3 --num-layers -1 --optimizer sgd"
        flags += " --learning-rate 0.02 --zero-stage 3 --batch-size 2 --iters 4"
        return f"{flags} --steps-per-report 1 {more}".split()

    def job(more="", ranks=1, form="text", pairs=PAIRS):
        for split in ("train", "valid", "test"):
            rows = (json.dumps(FORMS.get(form, form)(*pair)) + "\n" for pair in pairs)
            (tmp_path / f"{split}.jsonl").write_text("".join(rows))
        run_ranks(ranks, lambda _: lora.run(argv(more)))
        return tmp_path / "out"

    job.argv = argv
    return job


def gap(model, prompt, *answers):
    given, found = [USER, *prompt, 0, ASSISTANT], []
    for answer in answers:
        tokens = mx.array([*given, *answer, 0])
        each = nn.losses.cross_entropy(model(tokens[None, :-1])[0], tokens[1:])
        found.append(-each[len(given) - 1 :].sum())
    return found[0] - found[1]


def by_a_plain_loop(argv):
    args, model, optimizer = textbook.set_up_as(argv)
    frozen, start, losses = load(args.model)[0], models.weights_of(model), []

    def loss(pairs):
        margins = mx.stack([gap(model, *pair) - gap(frozen, *pair) for pair in pairs])
        return -nn.log_sigmoid(args.dpo_beta * margins).mean()

    for pairs in textbook.updates_for(args, PAIRS):
        value, gradients = nn.value_and_grad(model, loss)(pairs)
        optimizer.update(model, gradients)
        losses.append(value.item())
    return start, models.weights_of(model), losses


@pytest.mark.parametrize(
    ("more", "ranks", "form"),
    [
        ("--fine-tune-type full", 3, "text"),
        ("--zero-stage 1 --batch-size 1 --grad-accumulation-steps 2", 1, "messages"),
        (
            "--offload frozen --tile-tokens 64 --grad-accumulation-steps 2 --batch-size 1",
            1,
            "no prompt",
        ),
        slow("--grad-checkpoint", 3, "the prompt twice"),
        slow("--fine-tune-type full --zero-stage auto --trainable *", 1, "text"),
    ],
)
def test_weights_and_losses_are_those_of_a_plain_loop(more, ranks, form, job):
    out = job(more, ranks, form)
    start, want, losses = by_a_plain_loop(job.argv(more))
    assert_same_weights(weights(out), want, start)
    rows = metrics(out)[:: 4 // len(losses)]
    assert [row["loss"] for row in rows] == pytest.approx(losses, rel=1e-4)
    assert rows[0]["margin"] == pytest.approx(0, abs=1e-4)


def test_the_comparison_notices_another_beta(job):
    start, want, _ = by_a_plain_loop(job.argv("--dpo-beta 0.301"))
    with pytest.raises(AssertionError, match="off by"):
        assert_same_weights(weights(job()), want, start)


@pytest.mark.long
@pytest.mark.parametrize("loses_the_file", [False, True])
def test_a_resumed_run_keeps_its_reference(loses_the_file, job, capsys):
    out = job("--fine-tune-type full --iters 3")
    if loses_the_file:
        (out / reference.FILE).write_text("{")
    capsys.readouterr()
    job("--fine-tune-type full --resume --seed 5", ranks=2)
    assert ("scoring" in capsys.readouterr().out) == loses_the_file
    start, want, _ = by_a_plain_loop(job.argv("--fine-tune-type full"))
    assert_same_weights(weights(out), want, start)


def test_a_resume_from_other_starting_weights_or_with_another_objective_is_refused(job, tmp_path):
    out = job("--fine-tune-type full --iters 1")
    before = (out / reference.FILE).read_text()
    with pytest.raises(CheckpointError, match="started from other weights"):
        job(f"--fine-tune-type full --resume --resume-adapter-file {out}/adapters.safetensors")
    with pytest.raises(CheckpointError, match=r"has the objective dpo.*resume_adapter_file"):
        job("--fine-tune-type full --resume --objective sft", form=lambda p, *_: {"text": text(p)})
    assert (out / reference.FILE).read_text() == before


@pytest.mark.long
def test_reports_the_test_and_the_plot_show_margins_and_the_share_ranked_rightly(job, capsys):
    out = job("--iters 6 --batch-size 5 --test --keep-best", ranks=2)
    said, last = capsys.readouterr().out, metrics(out)[-1]
    assert round(last["accuracy"], 6) == last["val_accuracy"] == last["test_accuracy"] == 1
    assert last["test_margin"] > last["margin"] > 0 and last["base_test_loss"] == math.log(2)
    assert "right 100%" in said and "100% ranked rightly" in said and "Base loss 0.693" in said
    assert len(plot.figure_of(metrics(out), "", None).axes) == 3
    argv = [word for word in job.argv("--test") if word != "--train"]
    lora.run(argv)
    assert f"Test loss {last['test_loss']:.3f}" in capsys.readouterr().out


def test_the_reference_is_the_start_of_this_very_run(job, tmp_path, capsys):
    start = job("--iters 2").rename(tmp_path / "first") / "adapters.safetensors"
    job(f"--iters 1 --resume-adapter-file {start}")
    (tmp_path / "scale.yaml").write_text("lora_parameters: {scale: 5.0}")
    with pytest.warns(RuntimeWarning, match="has the scale"):
        out = job(f"--iters 1 --resume-adapter-file {start} -c {tmp_path / 'scale.yaml'} --test")
        (row,) = metrics(out)
        assert row["loss"] == pytest.approx(math.log(2), abs=1e-4)
        capsys.readouterr()
        only_tests = [word for word in job.argv("--test") if word != "--train"]
        lora.run(only_tests)
    assert f"Test loss {row['test_loss']:.3f}" in capsys.readouterr().out
    start.unlink()
    with pytest.raises(InputError, match="is its reference"):
        lora.run(only_tests)


@pytest.mark.parametrize(
    ("row", "seen"),
    [
        ({"system": "w7", "prompt": "w8", "chosen": "w9", "rejected": "w10"}, "w7 .*w8 .*⟦w9"),
        (
            {"prompt": said_by("system", [7])}
            | {"chosen": said_by("user", [8]) + said_by("assistant", [9])}
            | {"rejected": said_by("user", [8]) + said_by("assistant", [10])},
            "w7 .*w8 .*⟦w9",
        ),
    ],
)
def test_no_part_of_a_prompt_is_dropped(row, seen, job, capsys):
    job("--iters 1", form=lambda *_: row)
    assert re.search(seen, capsys.readouterr().out)


@pytest.mark.parametrize(
    ("more", "form", "expected"),
    [
        ("--objective sft", "text", "train.jsonl:1: .*preference data; set 'objective: dpo'"),
        ("", lambda p, *_: {"text": text(p)}, "needs the fields 'prompt', 'chosen' and 'rejected'"),
        ("", lambda *_: {"question": "w5", "chosen": "a", "rejected": "b"}, "as prompt_feature"),
        ("--zero-stage 0", "text", "dpo needs zero_stage 1, 2 or 3"),
        ("", lambda *pair: FORMS["text"](*pair) | {"rejected": None}, ":1: 'rejected' is null"),
        (
            "",
            lambda p, c, r: {"chosen": said_by("user", p), "rejected": said_by("user", r)},
            "no prompt in common",
        ),
    ],
)
def test_bad_input_is_named(more, form, expected, job):
    with pytest.raises(InputError, match=expected):
        job(more, form=form)
