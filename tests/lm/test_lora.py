"""The command `sharded_lm.lora`."""

import json
import re
import shutil
import sys
from types import SimpleNamespace

import mlx.core as mx
import mlx.optimizers as optim
import mlx_lm
import numpy as np
import pytest
from mlx_lm import fuse
from mlx_lm import lora as stock
from mlx_lm.tuner import callbacks

import sharded_lm
from sharded_lm import lora
from sharded_lm.inputs.errors import InputError
from sharded_lm.planning import auto
from sharded_lm.training import job
from sharded_optim import ClusterError
from sharded_optim.testing import run_ranks
from tests.support import cluster, models, textbook
from tests.support.parity import assert_same_weights, read_files, trainer_run
from tests.support.tiny_model import DATA, write_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def flags(model, tmp_path):
    def flags(more="", out="out"):
        places = ["--model", model, "--data", DATA, "--adapter-path", tmp_path / out]
        usual = "--num-layers -1 --iters 3 --batch-size 2 --val-batches 1 --test-batches 1"
        rate = "--optimizer sgd --learning-rate 0.05 --zero-stage 3"
        return [*map(str, places), *f"{usual} {rate} {more}".split()]

    return flags


@pytest.fixture
def never_loads(monkeypatch):
    monkeypatch.setattr(job, "load", lambda *_, **__: pytest.fail("the model was loaded"))


def on_ranks(argv, count=2):
    run_ranks(count, lambda _: lora.run(argv))


def errors_of(argv_of):
    def rank(group):
        with pytest.raises((InputError, ClusterError)) as caught:
            lora.run(argv_of(group.rank()))
        return str(caught.value)

    return run_ranks(2, rank)


def saved(folder):
    return read_files(folder)["adapters.safetensors"][1]


def stock_run(argv):
    theirs = stock.build_parser().parse_known_args(argv)[0]
    given = {k: v for k, v in vars(theirs).items() if v is not None}
    stock.run(SimpleNamespace(**stock.CONFIG_DEFAULTS | given))


@pytest.mark.long
def test_stage_zero_is_stock_and_the_others_are_the_textbook(flags, tmp_path):
    full = "--train --fine-tune-type full"
    run_ranks(2, lambda _: stock_run(flags(full, "stock")))
    start, right, _ = textbook.command(flags(full))
    for stage in range(4):
        on_ranks(flags(f"{full} --zero-stage {stage}", f"stage{stage}"))
        want, tolerance = (right, 1e-3) if stage else (saved(tmp_path / "stock"), 0)
        assert_same_weights(saved(tmp_path / f"stage{stage}"), want, start, tolerance)


@pytest.mark.parametrize(
    "kind", ["lora", "dora", "full", "full --trainable *", "lora --trainable *.embed_tokens"]
)
def test_output_generates_and_fuses_in_stock_mlx_lm(kind, flags, model, tmp_path, monkeypatch):
    on_ranks(flags(f"--train --fine-tune-type {kind}"))
    out, fused = str(tmp_path / "out"), str(tmp_path / "fused")
    tuned, tokenizer = mlx_lm.load(str(model), adapter_path=out)
    assert isinstance(mlx_lm.generate(tuned, tokenizer, "Q: Explain", max_tokens=2), str)
    words = ["fuse", "--model", str(model), "--adapter-path", out, "--save-path", fused]
    monkeypatch.setattr(sys, "argv", words)
    fuse.main()
    prompt = mx.array([tokenizer.encode("Q: Explain the amber harbor lamp.")])
    base, merged = (np.array(mlx_lm.load(path)[0](prompt)) for path in (str(model), fused))
    np.testing.assert_allclose(merged, np.array(tuned(prompt)), atol=1e-4)
    assert np.abs(merged - base).max() > 1e-2


@pytest.mark.long
def test_trainable_gives_the_textbooks_weights_on_the_same_parameters(flags, model, tmp_path):
    base = read_files(model)["model.safetensors"][1]
    full = flags("--train --fine-tune-type full --trainable model.embed_tokens")
    on_ranks(full)
    assert "model.embed_tokens.weight" in saved(tmp_path / "out")
    assert_same_weights(saved(tmp_path / "out"), textbook.command(full)[1], base)
    # With adapters, the main file has them merged, and the numbered ones have them as they are.
    mixed = flags("--train --trainable *.embed_tokens --save-every 3", "mixed")
    lora.run(mixed)
    raw, files = textbook.command(mixed)[1], read_files(tmp_path / "mixed")
    merged = {name: base[name] for name in files["adapters.safetensors"][1]}
    for name in merged:
        layer = name.removesuffix("weight")
        lora_a, lora_b = raw.get(f"{layer}lora_a"), raw.get(f"{layer}lora_b")
        merged[name] = raw[name] if name in raw else base[name] + 20 * (lora_a @ lora_b).T
    assert_same_weights(files["adapters.safetensors"][1], merged, base)
    assert files["0000003_adapters.safetensors"][1].keys() == raw.keys()


@pytest.mark.parametrize(
    ("pattern", "quantized", "expected"),
    [
        ("embed_tokens", False, "did you mean model.embed_tokens.weight?"),
        ("*.embed_tokens", True, "is quantized, and has no gradient"),
        ("model.norm", True, "would round the adapters away"),
    ],
)
def test_trainable_refuses_what_cannot_be_trained(pattern, quantized, expected, flags, tmp_path):
    config = {"quantization": {"group_size": 32, "bits": 4}} if quantized else {}
    more = f"--train --trainable {pattern} --model {write_model(tmp_path / 'model', **config)}"
    assert all(expected in error for error in errors_of(lambda _: flags(more)))


def test_a_merged_file_is_not_taken_for_adapters_to_go_on_from(flags, tmp_path):
    mixed = "--train --trainable *.embed_tokens"
    lora.run(flags(mixed))
    again = f"{mixed} --resume-adapter-file {tmp_path / 'out' / 'adapters.safetensors'}"
    with pytest.raises(InputError, match=r"merged.*numbered"):
        lora.run(flags(again, "again"))


@pytest.mark.parametrize("kind", ["lora", "dora", "mixed"])
@pytest.mark.parametrize("stage", [0, 3])
def test_train_writes_a_folder_that_mlx_lm_loads(kind, stage, model, tmp_path):
    tuned = models.tuned(mlx_lm.load(str(model))[0], kind, dropout=0.25, layers=2)
    run = trainer_run(tuned, optim.SGD(0.1), stage, tmp_path, train=sharded_lm.train)
    loaded, prompt = mlx_lm.load(str(model), adapter_path=tmp_path / "rank0")[0], mx.array([[3, 9]])
    if stage:
        run.optimizer.unshard()
    assert mx.allclose(loaded(prompt), tuned.eval()(prompt), atol=1e-5)
    assert not mx.allclose(loaded(prompt), mlx_lm.load(str(model))[0](prompt), atol=1e-3)
    dropouts = [m._p_1 for m in loaded.modules() if hasattr(m, "_p_1")]
    assert set(dropouts) == (set() if kind == "mixed" else {0.75})


@pytest.mark.long
def test_the_test_loss_is_the_textbooks_with_and_without_training(flags, model, tmp_path, capsys):
    def loss(more, run=lora.run):
        run_ranks(2, lambda _: run(flags(f"--test --test-batches -1 {more}")))
        return float(re.search(r"Test loss ([\d.]+),", capsys.readouterr().out)[1])

    def right(**adapters):
        rows = textbook.text_rows(model, DATA / "test.jsonl")
        return pytest.approx(
            textbook.mean_loss(mlx_lm.load(str(model), **adapters)[0], rows), abs=6e-4
        )

    assert loss("--adapter-path=") == right()
    trained = loss("--train")
    assert trained == right(adapter_path=str(tmp_path / "out")) and trained != right()
    for stage in ("1", "3", "auto", "3 --memory-budget 1GB"):
        assert loss(f"--zero-stage {stage}") == trained
    assert loss("--zero-stage 0") == loss("", stock_run) != trained


def test_reports_go_to_the_service_once_and_to_the_metrics_file(flags, tmp_path, monkeypatch):
    made, reports = [], []

    class Service(callbacks.TrainingCallback):
        def __init__(self, project_name, **_):
            made.append(project_name)

        def on_train_loss_report(self, info):
            reports.append(info)

    monkeypatch.setitem(callbacks.SUPPORT_CALLBACK, "wandb", Service)
    on_ranks(flags("--train --report-to wandb --project-name lamps --steps-per-report 1"))
    lines = (tmp_path / "out" / "metrics.jsonl").read_text().splitlines()
    rows = list(map(json.loads, lines))
    assert made == ["lamps"]
    assert [row["iteration"] for row in rows] == [1, 2, 3]
    assert [row["loss"] for row in rows] == [info["train_loss"] for info in reports]
    for name in ("grad_norm", "tokens_per_second", "peak_bytes"):
        assert all(row[name] > 0 for row in rows)


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("", "--train or --test"),
        ("--train --zero-stag 2", "did you mean --zero-stage?"),
        ("--train --zero-stage 0 --batch-size 3", "use 2 or 4"),
        ("--train --mask-prompt --train-on all", "drop one"),
        ("--train --model ./no/such", "there is no folder"),
        ("--train --data ./no/such", "there is no folder"),
        ("--train --zero-stage 0 --resume", "resume needs zero_stage 1, 2 or 3"),
        ("--test", "no adapter_config.json"),
    ],
)
def test_bad_input_stops_every_rank_before_loading(more, expected, flags, never_loads):
    for error in errors_of(lambda _: flags(more)):
        assert expected in error
        assert "\n" not in error


def test_stage_0_cannot_train_on_every_reply(flags, never_loads):
    for error in errors_of(lambda _: flags("--train --zero-stage 0 --train-on replies")):
        assert "replies needs zero_stage 1, 2 or 3" in error


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("--learning-rate 0.1", "the option learning_rate: 0.05 on rank 0, 0.1 on rank 1"),
        ("--zero-stage 2", "the option zero_stage"),
        ("--itres 2", "did you mean --iters?"),
        ("--data ./no/such", "there is no folder"),
    ],
)
def test_one_ranks_options_stop_them_all(more, expected, flags, never_loads):
    for error in errors_of(lambda rank: flags(f"--train {more * rank}")):
        assert expected in error


def test_ranks_compare_data_by_content(flags, tmp_path):
    copy = shutil.copytree(DATA, tmp_path / "data")
    text = (copy / "train.jsonl").read_text()

    def argv(rank):
        return [*flags("--train --iters 1"), *["--data", str(copy)] * rank]

    (copy / "train.jsonl").write_text("\ufeff" + text.replace("\n", "\r\n\n"), newline="")
    run_ranks(2, lambda group: lora.run(argv(group.rank())))
    (copy / "train.jsonl").write_text(text.replace("amber", "umber", 1))
    assert all("differ in the data in train.jsonl" in error for error in errors_of(argv))
    (copy / "train.jsonl").write_text(text + "{broken\n")
    assert all("train.jsonl:65" in error for error in errors_of(argv))


def test_an_error_while_one_rank_loads_stops_them_all(flags, model, tmp_path):
    broken = shutil.copytree(model, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"cut short")

    def rank(group):
        with pytest.raises((InputError, ClusterError), match=r"cannot load .*broken"):
            lora.run([*flags("--train"), *["--model", str(broken)] * group.rank()])

    run_ranks(2, rank)


@pytest.mark.slow
def test_a_run_that_cannot_fit_the_smallest_machine_says_so_first(flags, never_loads):
    budgets = ["1GB", "100kB"]
    for error in errors_of(
        lambda r: flags(f"--train --zero-stage auto --memory-budget {budgets[r]}")
    ):
        assert "cannot fit in 100.0 kB" in error
        assert "sharded_lm.plan" in error


COMMAND = [sys.executable, "-m", "sharded_lm.lora"]
UNCOMPILED = {"MLX_DISABLE_COMPILE": "1"}


@pytest.mark.slow
def test_only_rank_zero_prints_and_writes(flags, tmp_path):
    argv = flags("--train --test --zero-stage auto --adapter-path out")
    first, second = cluster.succeed(2, [*COMMAND, *argv], tmp_path, env=UNCOMPILED)
    assert second.output == ""
    for text in (
        "2 · ring backend",
        "is the fastest that fits",
        "stock, unsharded",
        "sent per step",
    ):
        assert text in first.output
    assert saved(tmp_path / "rank0" / "out")
    assert not [path for path in (tmp_path / "rank1").rglob("*") if path.is_file()]


@pytest.mark.long
def test_an_error_is_one_line_and_a_failure_on_every_real_rank(flags, tmp_path):
    for outcome in cluster.outcomes(2, [*COMMAND, *flags("--train --row-shares 1")], tmp_path):
        assert outcome.status == 1
        assert outcome.output.splitlines() == [
            "sharded_lm.lora: error: row_shares needs a number above 0 for each of 2 ranks, "
            "not [1.0]"
        ]


@pytest.mark.slow
def test_with_no_options_a_hub_data_set_is_planned_and_trained_on(model, tmp_path):
    (tmp_path / "datasets.py").write_text(
        "exceptions = None\ndef load_dataset(_): return {'train': [{'text': 'The lamp.'}] * 4}"
    )
    argv = ["--train", "--model", model, "--data", "owner/name", "--num-layers=1", "--iters=1"]
    env = UNCOMPILED | {"PYTHONPATH": str(tmp_path)}
    first, _ = cluster.succeed(2, [*COMMAND, *argv], tmp_path, env=env, deadline=120)
    assert "stage 2 is the fastest that fits" in first.output


@pytest.mark.long
def test_with_no_options_a_run_that_cannot_be_planned_still_runs(
    flags, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(auto, "_ask_child", lambda *_: {"error": "cannot plan this run"})
    argv = flags("--train")
    del argv[(at := argv.index("--zero-stage")) : at + 2]
    on_ranks(argv)
    assert "Trying stage 3 all the same" in capsys.readouterr().out and saved(tmp_path / "out")
