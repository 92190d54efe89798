"""The command `sharded_lm.fuse`."""

import json
import sys

import mlx.core as mx
import mlx_lm
import psutil
import pytest
from mlx.utils import tree_flatten, tree_map
from mlx_lm import fuse as stock
from mlx_lm import utils

from sharded_lm import fuse
from sharded_lm.training.folder import write_adapter_config
from tests.support import cluster, models
from tests.support.checkpoints import raw
from tests.support.tiny_model import write_model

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


def test_a_folder_with_another_models_files_or_no_adapters_is_refused(tmp_path):
    argv = [*prepare(tmp_path), "--save-path", str(tmp_path)]
    with pytest.raises(SystemExit, match=r"holds no adapter_config\.json"):
        fuse.main([*argv, "--adapter-path", str(tmp_path)])
    (tmp_path / "model-00001-of-00002.safetensors").touch()
    with pytest.raises(SystemExit, match="of another model"):
        fuse.main(argv)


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
    ours, theirs = (cluster.launch(1, growth, tmp_path, argv, own)[0] for own in (True, False))
    print(f"of the model: {ours / size:.3f}, and stock {theirs / size:.3f}")
    assert ours < size / 4 < theirs
