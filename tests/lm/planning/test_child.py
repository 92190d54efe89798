import shutil
import sys

import mlx.core as mx
import pytest

from sharded_lm import lora
from sharded_lm.planning import auto
from tests.support.tiny_model import DATA, write_model


def test_planning_runs_no_file_of_the_current_folder(tmp_path, monkeypatch, capsys):
    model = write_model(tmp_path / "model", num_hidden_layers=1)
    (tmp_path / "tokenize.py").write_text("open('ran', 'w').close()\n")
    monkeypatch.chdir(tmp_path)
    flags = "--train --iters 1 --batch-size 1 --val-batches 0 --num-layers -1 --memory-budget 1GB"
    lora.run(["--model", str(model), "--data", str(DATA), *flags.split()])
    assert "it will peak at" in capsys.readouterr().out
    assert not (tmp_path / "ran").exists()


def test_a_child_that_has_died_before_its_question_gives_an_error(monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    child = auto._start_child()
    child.wait(60)
    assert "exit status 1" in auto._ask_child(child, [], 60, lambda: None)["error"]


@pytest.mark.long
def test_a_float16_start_file_that_the_plan_has_not_seen_keeps_its_loss_scale(tmp_path, capsys):
    model = write_model(tmp_path / "model", torch_dtype="bfloat16", num_hidden_layers=1)
    flags = f"--model {model} --data {DATA} --train --iters 1 --val-batches 0 --num-layers 1"

    def trained(name, more):
        lora.run(f"{flags} --adapter-path {tmp_path / name} {more}".split())
        return mx.load(str(tmp_path / name / "adapters.safetensors"))

    halves = {k: v.astype(mx.float16) for k, v in trained("first", "--zero-stage 2").items()}
    mx.save_safetensors(str(start := tmp_path / "start.safetensors"), halves)
    more = f"--resume-adapter-file {start} --optimizer sgd --learning-rate 0.1"
    want, got = trained("named", f"{more} --zero-stage 2"), trained("chosen", more)
    assert "stage 1 is the fastest" in capsys.readouterr().out
    assert all(mx.array_equal(got[name], want[name]) for name in want)
