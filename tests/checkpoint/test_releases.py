"""What each release's own code saved is resumed by today's, to the right weights."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import mlx_lm
import pytest
from mlx_lm import lora as stock

from sharded_lm import lora
from sharded_optim.testing import run_ranks
from tests.support.parity import assert_same_weights, read_files

RELEASES = Path(__file__).parents[1] / "fixtures" / "releases"


def weights(folder, name="adapters.safetensors"):
    return read_files(folder)[name][1]


@pytest.mark.parametrize(
    ("run", "ranks"), [("first/lora", 1), ("second/lora", 1), ("second/full", 2)]
)
def test_a_released_run_resumes_to_stocks_weights(run, ranks, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(RELEASES / "inputs", tmp_path / "inputs"))
    folder = shutil.copytree(RELEASES / run, Path("resumed"))
    mlx_lm.load("model", adapter_path="resumed")
    flags = ["-c", f"{Path(run).name}.yaml", "--iters", "8", "--adapter-path"]

    # With another seed, only the checkpoint can lead to the right weights.
    run_ranks(ranks, lambda _: lora.run([*flags, "resumed", "--resume", "--seed", "5"]))
    said = capsys.readouterr().out
    assert "resuming after iteration 4 of 8" in said
    assert "differs" not in said
    assert not list(folder.glob("earlier*"))
    rows = (folder / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(row)["iteration"] for row in rows] == [2, 4, 6, 8]
    earlier = json.loads((RELEASES / run / "metrics.jsonl").read_text().splitlines()[-1])
    assert earlier.keys() <= json.loads(rows[-1]).keys()

    monkeypatch.setattr(sys, "argv", ["mlx_lm.lora", *flags, "stock"])
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")  # Stock sets it, and this puts it back.
    stock.main()
    assert_same_weights(weights(folder), weights("stock"), weights(RELEASES / run))


@pytest.mark.parametrize(
    ("release", "keywords", "tolerance"),
    [
        ("first", {"stage": 2}, 1e-3),
        # On another machine, some of the 8-bit moments may round the other way.
        ("second", {"lean_state": True}, 2e-2),
    ],
)
def test_a_released_loop_goes_on_from_its_checkpoint(release, keywords, tolerance, tmp_path):
    loop = runpy.run_path(str(RELEASES / "inputs/loop.py"))
    model, optimizer = loop["start"](**keywords)
    assert optimizer.load_checkpoint(RELEASES / release / "checkpoint") == {"steps": 3}
    optimizer.save_trainable_weights(tmp_path / "start.safetensors")
    loop["train"](model, optimizer, range(3, 5))
    optimizer.save_trainable_weights(tmp_path / "end.safetensors")
    got, start = weights(tmp_path, "end.safetensors"), weights(tmp_path, "start.safetensors")
    want = weights(RELEASES / release, "after-5-steps.safetensors")
    assert_same_weights(got, want, start, tolerance)
