"""What each release's own code saved is resumed by today's, to the right weights."""

import json
import runpy
import shutil
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest
from mlx.utils import tree_unflatten

from sharded_lm import lora
from sharded_optim.testing import run_ranks
from tests.support import textbook
from tests.support.checkpoints import listing, tensor_file
from tests.support.models import weights_of
from tests.support.parity import assert_same_weights, read_files

RELEASES = Path(__file__).parents[1] / "fixtures" / "releases"


def weights(folder, name="adapters.safetensors"):
    return read_files(folder)[name][1]


@pytest.mark.parametrize(
    ("run", "ranks"), [("first/lora", 1), ("second/lora", 1), ("second/full", 2), ("third/lora", 1)]
)
def test_a_released_run_goes_on_as_the_textbook_would(run, ranks, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(RELEASES / "inputs", tmp_path / "inputs"))
    folder = shutil.copytree(RELEASES / run, Path("resumed"))
    mlx_lm.load("model", adapter_path="resumed")
    # The textbook draws other dropout masks.
    config = Path(f"{Path(run).name}.yaml")
    config.write_text(config.read_text().replace("dropout: 0.1", "dropout: 0.0"))
    flags = ["-c", str(config), "--iters", "8", "--adapter-path"]
    if (folder / "best").exists():
        flags.insert(0, "--keep-best")

    # With another seed, only the checkpoint can lead to the right weights.
    run_ranks(ranks, lambda _: lora.run([*flags, "resumed", "--resume", "--seed", "5"]))
    said = capsys.readouterr().out
    assert "resuming after iteration 4 of 8" in said
    assert "differs" not in said
    # Its best loss counted padding, and cannot be compared. Those weights are kept apart.
    if (RELEASES / run / "best").exists():
        assert listing(folder / "earlier-1") == listing(RELEASES / run / "best")
    assert not list(folder.glob("earlier-2" if (folder / "best").exists() else "earlier*"))
    rows = (folder / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(row)["iteration"] for row in rows] == [2, 4, 6, 8]
    earlier = json.loads((RELEASES / run / "metrics.jsonl").read_text().splitlines()[-1])
    assert earlier.keys() <= json.loads(rows[-1]).keys()

    args, model, optimizer = textbook.set_up_as([*flags, "unused"])
    saved = mx.load(str(tensor_file(RELEASES / run / "checkpoints/0000004")))

    def part(prefix):
        own = [(name[len(prefix) :], v) for name, v in saved.items() if name.startswith(prefix)]
        return tree_unflatten([(name.replace("/", "."), value) for name, value in own])

    model.update(part("master/"))
    optimizer.state = part("state/") | part("optimizer/0/")
    args.iters -= 4
    rows = textbook.text_rows("model", "data/train.jsonl")
    textbook.train(model, optimizer, textbook.updates_for(args, rows, start=4 * args.batch_size))
    assert_same_weights(weights(folder), weights_of(model), weights(RELEASES / run))


@pytest.mark.parametrize(
    ("release", "keywords", "tolerance"),
    [
        ("first", {"stage": 2}, 1e-3),
        # On another machine, some of the 8-bit moments may round the other way.
        ("second", {"lean_state": True}, 2e-2),
        ("third", {"lean_state": True}, 2e-2),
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
