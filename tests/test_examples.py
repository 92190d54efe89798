"""The examples and the manual's snippets run as written, on a tiny model."""

import json
import os
import re
import subprocess
import sys

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from mlx_lm import convert
from mlx_lm.tuner import trainer

from sharded_lm import lora
from sharded_optim import ShardedOptimizer
from sharded_optim.testing import run_ranks
from tests import manual
from tests.support import cluster, models
from tests.support.cluster import ROOT
from tests.support.tiny_model import write_model

EXAMPLES = ROOT / "examples"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}


def run(command, cwd, **env):
    return subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=500,
    )


def losses(folder):
    return [
        json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()
    ]


@pytest.mark.parametrize("name", ["full", "lora", "qlora"])
def test_config_trains(name, tmp_path):
    model = tmp_path / "model"
    write_model(model)
    if name == "qlora":
        convert(str(model), str(model := tmp_path / "4bit"), quantize=True, q_group_size=32)
    job = ["-c", EXAMPLES / f"{name}.yaml", "--model", model, "--data", EXAMPLES / "data"]
    job += [
        "--adapter-path",
        tmp_path / "out",
        "--num-layers=-1",
        "--zero-stage=3",
        "--iters=8",
        "--learning-rate=3e-3",
    ]
    run_ranks(2, lambda _: lora.run(list(map(str, job))))
    first, *_, last = losses(tmp_path / "out")
    assert last < first


def demo(tmp_path, python, *flags):
    write_model(tmp_path / "model")
    command = [
        python,
        EXAMPLES / "demo.py",
        "--model",
        "model",
        "--iters=6",
        "--learning-rate=3e-3",
    ]
    return run([*command, *flags], tmp_path)


def assert_demo_works(tmp_path, python):
    done = demo(tmp_path, python)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "memory per rank" in done.stdout and re.search(r"\n  before .*\n  after ", done.stdout)
    assert re.search(r"stock mlx-lm +█* +\d+\n +sharded-optim +█* +\d+", done.stdout)
    first, *_, last = losses(tmp_path / "out" / "full")
    assert last < first


@pytest.mark.slow
def test_demo_trains_and_generates(tmp_path):
    assert_demo_works(tmp_path, sys.executable)


@pytest.mark.slow
def test_demo_fails_when_a_rank_does(tmp_path):
    done = demo(tmp_path, sys.executable, "--num-layers=99")
    assert done.returncode == 1
    assert "The demo failed on rank" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_demo_runs_from_an_installed_package(source, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)  # Or pip would find the checkout installed.
    python, url = tmp_path / "env" / "bin" / "python", f"git+{ROOT.as_uri()}"
    steps = [[sys.executable, "-m", "venv", "env"]]
    if source == "wheel":
        steps.append([python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir=.", url])
    for step in steps:
        assert run(step, tmp_path).returncode == 0
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else url
    assert run([python, "-m", "pip", "install", package], tmp_path).returncode == 0
    assert_demo_works(tmp_path, python)
    job = ["--model", "model", "--adapter-path", "out/full"]
    for name, flags in {
        "sharded_lm.fuse": job,
        "sharded_lm.plan": ["--model", "model", "--num-layers=-1", "--memory", "1GB,2GB"],
        "sharded_lm.lora": ["-c", EXAMPLES / "qlora.yaml", *job, "--num-layers=-1", "--iters=2"],
        "sharded_optim.doctor": [],
    }.items():
        data = ["--data", EXAMPLES / "data"] * (name == "sharded_lm.lora")
        done = run([python.with_name(name), *flags, *data], tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr


def test_loop_learns_and_saves(tmp_path):
    first, _ = cluster.succeed(2, [sys.executable, EXAMPLES / "loop.py"], tmp_path)
    assert float(first.output.split()[-1]) == pytest.approx(0.5, abs=0.1)
    saved = mx.load(str(tmp_path / "rank0" / "out" / "loop.safetensors"))
    assert saved["layers.2.weight"].shape == (64, 64)


@pytest.mark.slow
def test_benchmark_compares_methods(tmp_path):
    command = [sys.executable, EXAMPLES / "benchmarks" / "compare.py", "tiny", "--repeats=1"]
    done = run([*command, "--methods", "stage3", "fully_shard", "--json=out.json"], tmp_path)
    assert done.returncode == 0, done.stderr
    for row in json.loads((tmp_path / "out.json").read_text()).values():
        assert row["peak_bytes"] > 6 * row["parameters"]


@pytest.mark.parametrize("name", SNIPPETS)
def test_snippet_runs(name, tmp_path, monkeypatch):
    """With a model, data and arguments at hand, and an optimizer unless it makes its own."""
    monkeypatch.chdir(tmp_path)
    code = SNIPPETS[name]

    def rank(_):
        model, rows = models.llama(layers=2), models.rows(8, longest=12)
        names = {"mx": mx, "nn": nn, "optim": optim, "ShardedOptimizer": ShardedOptimizer}
        names |= {"model": model, "train_set": rows, "valid_set": rows, "train": trainer.train}
        names["load_teacher"] = models.llama
        names["args"] = trainer.TrainingArgs(batch_size=2, iters=2, val_batches=1)
        if "ShardedOptimizer(" not in code:
            names["optimizer"] = ShardedOptimizer(optim.AdamW(1e-3), model)
        exec(code, names)
        return type(names["optimizer"])

    assert run_ranks(2, rank) == [ShardedOptimizer] * 2


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_tables_of_options_are_those_declared():
    assert manual.PAGE.read_text() == manual.up_to_date(), "run `python -m tests.manual`"
    python = (ROOT / "docs/python.md").read_text()
    assert all(f"`{name}`" in python for name in manual.declared.OPTIONS)
