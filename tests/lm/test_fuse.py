"""The command `sharded_lm.fuse`."""

import itertools
import json
import re
import shutil
import sys
from pathlib import Path

import mlx.core as mx
import mlx_lm
import psutil
import pytest
from mlx.utils import tree_flatten, tree_map
from mlx_lm import fuse as stock
from mlx_lm import utils

from sharded_lm import fuse
from sharded_lm.training.folder import write_adapter_config
from sharded_optim.integration import files
from tests.support import cluster, models
from tests.support.checkpoints import raw
from tests.support.marks import FREES_AS_METAL
from tests.support.tiny_model import CONFIG, write_model

QUANTIZED = {"quantization": {"group_size": 32, "bits": 4}}
EXPERTS = {"model_type": "mixtral", "num_local_experts": 3, "num_experts_per_tok": 2}


def prepare(folder, kind="lora", **config):
    base = write_model(folder / "base", **config)
    model = models.tuned(mlx_lm.load(str(base), lazy=True)[0], kind)
    trained = tree_map(
        lambda w: w + mx.random.normal(w.shape, w.dtype) / 50, model.trainable_parameters()
    )
    (folder / "run").mkdir()
    mx.save_safetensors(str(folder / "run/adapters.safetensors"), dict(tree_flatten(trained)))
    write_adapter_config(model, folder / "run/adapters.safetensors")
    return ["--model", str(base), "--adapter-path", str(folder / "run")]


def contents(folder):
    return {
        p.name: raw(p) if p.suffix == ".safetensors" else p.read_bytes() for p in folder.iterdir()
    }


@pytest.mark.parametrize(
    ("kind", "config", "more"),
    [
        ("lora", {"torch_dtype": "bfloat16"}, []),
        ("dora", QUANTIZED, []),
        ("lora", QUANTIZED | EXPERTS, []),
        ("lora", QUANTIZED, ["--dequantize"]),
        ("mixed", {}, []),
    ],
)
@pytest.mark.parametrize("file_bytes", [2**30, 20_000])
def test_every_file_is_stocks(kind, config, more, file_bytes, tmp_path, monkeypatch):
    class Limit:
        def __lshift__(self, _):
            return file_bytes

    monkeypatch.setattr(utils.make_shards, "__defaults__", (Limit(),))
    argv = [*prepare(tmp_path, kind, **config), *more, "--save-path"]
    fuse.main([*argv, str(tmp_path / "ours")])
    monkeypatch.setattr(sys, "argv", ["fuse", *argv, str(tmp_path / "stock")])
    stock.main()
    assert contents(tmp_path / "ours") == contents(tmp_path / "stock")
    index = json.loads((tmp_path / "ours/model.safetensors.index.json").read_text())
    assert (len(set(index["weight_map"].values())) > 1) == (file_bytes < 2**30)


def everything_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_refused(argv, message, folder):
    before = everything_in(folder)
    with pytest.raises(SystemExit, match=message) as refusal:
        fuse.main(argv)
    assert "\n" not in str(refusal.value)
    assert everything_in(folder) == before


def logits(folder, **keywords):
    return mlx_lm.load(str(folder), **keywords)[0](mx.array([[5, 6, 7, 8]]))


def cut(file):
    file.write_bytes(file.read_bytes()[:-10])


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("run/adapter_config.json", Path.unlink, "holds no adapter_config"),
        ("run/adapter_config.json", cut, "does not describe adapters"),
        ("run/adapters.safetensors", Path.unlink, "wait for its run to save"),
        ("run/adapters.safetensors", cut, "cannot read"),
        ("base/model.safetensors", cut, "cannot load the model"),
        ("base/tokenizer.json", cut, "cannot load the model"),
        ("base/config.json", lambda path: path.write_text("{}"), "cannot load the model"),
        ("out", Path.touch, "is not a folder"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(file, damage, message, tmp_path):
    argv = [*prepare(tmp_path), "--save-path", str(tmp_path / "out/fused")]
    damage(tmp_path / file)
    assert_refused(argv, message, tmp_path)


def test_a_gguf_export_that_fails_changes_nothing(tmp_path):
    argv = [*prepare(tmp_path, **QUANTIZED, model_type="qwen2"), "--export-gguf"]
    argv += ["--save-path", str(tmp_path / "base")]
    assert_refused(argv, "add --dequantize", tmp_path)
    assert_refused([*argv, "--dequantize", "--gguf-path", "no/x.gguf"], "no folder", tmp_path)
    assert_refused([*argv, "--dequantize"], "not supported for GGUF", tmp_path)


@pytest.mark.parametrize("name", ["x.gguf", "../x.gguf"])
def test_a_gguf_file_is_stocks_and_in_its_place(name, tmp_path, monkeypatch):
    argv = [*prepare(tmp_path), "--export-gguf", "--gguf-path", name, "--save-path"]
    for side in ("ours", "stock"):
        (tmp_path / side).mkdir()
    fuse.main([*argv, str(tmp_path / "ours/fused")])
    monkeypatch.setattr(sys, "argv", ["fuse", *argv, str(tmp_path / "stock/fused")])
    stock.main()
    got, want = (mx.load(str(tmp_path / side / "fused" / name)) for side in ("ours", "stock"))
    assert got.keys() == want.keys()
    assert all(mx.array_equal(got[key], want[key]) for key in want)


def test_another_model_or_the_users_own_files_are_not_overwritten(tmp_path):
    argv = [*prepare(tmp_path), "--save-path", str(tmp_path / "other")]
    # The same config, names and norms: only the matrices tell it from an earlier fuse.
    file = write_model(tmp_path / "other") / "model.safetensors"
    weights = {name: w * w.ndim for name, w in mx.load(str(file)).items()}
    mx.eval(weights)
    mx.save_safetensors(str(file), weights)
    assert_refused(argv, "of another model", tmp_path)
    cut(file)
    assert_refused(argv, "of another model", tmp_path)
    file.unlink()
    assert_refused(argv, "would be overwritten", tmp_path)


def test_an_earlier_fuse_of_the_same_base_is_replaced_with_all_its_files(tmp_path):
    argv = [*prepare(tmp_path, **QUANTIZED), "--save-path", str(tmp_path / "out")]
    for flags in ([], ["--dequantize"], []):
        fuse.main([*argv, *flags])
        fuse.main([*argv, *flags, "--save-path", str(tmp_path / "new")])
        assert contents(tmp_path / "out") == contents(tmp_path / "new")
        shutil.rmtree(tmp_path / "new")
        (tmp_path / "out/model.safetensors").rename(tmp_path / "out/model-1-of-1.safetensors")


def test_fusing_in_place_is_whole_or_nothing_wherever_it_is_interrupted(tmp_path, monkeypatch):
    base = tmp_path / "base"
    argv = [*prepare(tmp_path), "--save-path", str(base)]
    (base / "generation_config.json").write_text('{"eos_token_id": 0}')
    want, before = logits(base, adapter_path=tmp_path / "run"), everything_in(tmp_path)
    mx.eval(want)
    publish, moves_left = files.publish, 0

    def interrupted(source, target):
        nonlocal moves_left
        publish(source, target)
        moves_left -= 1
        if moves_left == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(files, "publish", interrupted)
    for moves in itertools.count(1):
        moves_left = moves
        try:
            fuse.main(argv)
            break
        except SystemExit:
            assert everything_in(tmp_path) == before
    assert moves > 10
    assert mx.allclose(logits(base), want, atol=1e-4)
    assert not list(base.glob("fuse-*"))


@pytest.mark.parametrize(("strength", "warned"), [(0.01, True), (10, False)])
def test_the_share_that_survives_quantizing_is_told(strength, warned, tmp_path, capsys):
    argv = [*prepare(tmp_path, **QUANTIZED), "--save-path"]
    file = str(tmp_path / "run/adapters.safetensors")
    adapters = {n: w * strength if n.endswith("_b") else w for n, w in mx.load(file).items()}
    mx.eval(adapters)
    mx.save_safetensors(file, adapters)
    fuse.main([*argv, str(tmp_path / "exact"), "--dequantize"])
    assert "warning" not in capsys.readouterr().err
    fuse.main([*argv, str(tmp_path / "rounded")])
    told = re.search(r"About (\d+)% .* --dequantize", capsys.readouterr().err)

    def all_weights(name):
        model = utils.dequantize_model(mlx_lm.load(str(tmp_path / name))[0])
        return mx.concatenate([w.flatten() for _, w in sorted(tree_flatten(model.parameters()))])

    true, stored = (all_weights(name) - all_weights("base") for name in ("exact", "rounded"))
    percent = 100 * (true @ stored / (true @ true)).item()
    assert bool(told) == warned == (percent < 90)
    if told:
        assert int(told[1]) == pytest.approx(max(percent, 0), abs=0.51)


def test_dropped_vision_weights_are_told_of_and_never_destroyed(tmp_path, capsys):
    argv = [*prepare(tmp_path, model_type="mistral3", text_config=CONFIG), "--save-path"]
    fuse.main([*argv, str(tmp_path / "text")])
    assert "vision" not in capsys.readouterr().err
    tower = {"vision_tower.patch.weight": mx.ones((8, 8))}
    mx.save_safetensors(str(tmp_path / "base/model-tower.safetensors"), tower)
    fuse.main([*argv, str(tmp_path / "out")])
    assert "drops the vision weights" in capsys.readouterr().err
    assert_refused([*argv, str(tmp_path / "base")], "would destroy them", tmp_path)


def growth(argv, ours):
    """On a rank: how far the resident size rises above what the imports and tokenizer took."""
    utils.load_tokenizer(argv[1])
    before, sys.argv = psutil.Process().memory_info().rss, ["fuse", *argv]
    (fuse if ours else stock).main()
    with open("/proc/self/status") as status:
        return int(status.read().partition("VmHWM:")[2].split()[0]) * 1024 - before


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak resident size from /proc")
@pytest.mark.parametrize(
    ("config", "more"),
    [
        ({}, []),
        pytest.param(QUANTIZED, [], marks=pytest.mark.slow),
        pytest.param(QUANTIZED, ["--dequantize"], marks=pytest.mark.slow),
    ],
)
def test_the_resident_size_grows_by_less_than_a_quarter_of_the_model(config, more, tmp_path):
    # MLX's lazy graph takes half a megabyte a block. At either width a block is 8 MB or more.
    width, depth = (1024, 48) if config else (512, 24)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": depth}
    argv = [*prepare(tmp_path, **sizes, **config), *more]
    size = (tmp_path / "base/model.safetensors").stat().st_size
    ours, theirs = (
        cluster.launch(1, growth, tmp_path, argv, own, env=FREES_AS_METAL)[0]
        for own in (True, False)
    )
    print(f"of the model: {ours / size:.3f}, and stock {theirs / size:.3f}")
    assert ours < size / 4 < theirs
