"""The command `sharded_lm.fuse`."""

import itertools
import json
import os
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import mlx_lm
import psutil
import pytest
from huggingface_hub.utils import filter_repo_objects
from mlx.utils import tree_flatten, tree_map, tree_unflatten
from mlx_lm import fuse as stock
from mlx_lm import utils
from mlx_lm.tuner.utils import linear_to_lora_layers

from sharded_lm import fuse, generate, lora
from sharded_lm.compat import rounding
from sharded_lm.compat.adapters import adapters_of, merged
from sharded_lm.training.folder import write_adapter_config
from sharded_optim.integration import files, size_text
from tests.support import cluster, models
from tests.support.checkpoints import raw
from tests.support.marks import FREES_AS_METAL
from tests.support.tiny_model import CONFIG, DATA, write_model

QUANTIZED = {"quantization": {"group_size": 32, "bits": 4}}
EXPERTS = {"model_type": "mixtral", "num_local_experts": 3, "num_experts_per_tok": 2}


def prepare(folder, kind="lora", strength=1, **config):
    base = write_model(folder / "base", **config)
    model = models.tuned(mlx_lm.load(str(base), lazy=True)[0], kind)
    trained = tree_map(
        lambda w: w + mx.random.normal(w.shape, w.dtype) / 50, model.trainable_parameters()
    )
    weights = {n: w * strength if n.endswith("_b") else w for n, w in tree_flatten(trained)}
    (folder / "run").mkdir()
    mx.save_safetensors(str(folder / "run/adapters.safetensors"), weights)
    write_adapter_config(model, folder / "run/adapters.safetensors")
    return ["--model", str(base), "--adapter-path", str(folder / "run")]


def contents(folder):
    return {
        p.name: raw(p) if p.suffix == ".safetensors" else p.read_bytes() for p in folder.iterdir()
    }


def stored(folder):
    return {n: w for file in folder.glob("*.safetensors") for n, w in mx.load(str(file)).items()}


@pytest.mark.parametrize(
    ("kind", "config", "more"),
    [
        ("lora", {}, []),
        ("dora", QUANTIZED, ["--dequantize"]),
        ("lora", QUANTIZED | EXPERTS, ["--dequantize"]),
        ("mixed", {"torch_dtype": "bfloat16"}, []),
    ],
)
@pytest.mark.parametrize("file_bytes", [2**30, 20_000])
def test_where_stock_loses_nothing_the_model_is_stocks(
    kind, config, more, file_bytes, tmp_path, monkeypatch
):
    class Limit:
        def __lshift__(self, _):
            return file_bytes

    monkeypatch.setattr(utils.make_shards, "__defaults__", (Limit(),))
    argv = [*prepare(tmp_path, kind, **config), *more, "--save-path"]
    ours, theirs = tmp_path / "ours", tmp_path / "stock"
    fuse.main([*argv, str(ours)])
    monkeypatch.setattr(sys, "argv", ["fuse", *argv, str(theirs)])
    stock.main()
    got, want = (
        {name: array for file in side.glob("*.safetensors") for name, array in raw(file).items()}
        for side in (ours, theirs)
    )
    assert got == want
    assert (ours / "config.json").read_bytes() == (theirs / "config.json").read_bytes()
    index, stocks = (
        json.loads((side / "model.safetensors.index.json").read_text()) for side in (ours, theirs)
    )
    assert index["metadata"] == stocks["metadata"]
    places = {name: file.name for file in ours.glob("*.safetensors") for name in raw(file)}
    assert index["weight_map"] == places
    assert (len(set(places.values())) > 1) == (file_bytes < 2**30)


def test_it_has_every_flag_of_stocks_with_its_default(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["fuse"])
    assert vars(stock.parse_arguments()).items() <= vars(fuse._parser().parse_args([])).items()


@pytest.mark.parametrize("kind", ["mlx", "transformers"])
def test_the_tokenizers_files_are_the_bases_and_no_others_are_copied(kind, tmp_path):
    argv = [*prepare(tmp_path), "--format", kind, "--save-path", str(tmp_path / "out")]
    base = tmp_path / "base"
    (base / "tokenizer.model").write_bytes(b"pieces")
    (base / "generation_config.json").write_text('{"top_k":   3}')
    (base / "additional_chat_templates").mkdir()
    (base / "additional_chat_templates/tools.jinja").write_text("{{ tools }}")
    kept = [path for path in base.rglob("*.*") if path.stem not in ("config", "model")]
    (base / "notes.txt").write_text("private")
    for _ in range(2):
        fuse.main(argv)
    assert len(kept) == 5 and not (tmp_path / "out/notes.txt").exists()
    for path in kept:
        assert (tmp_path / "out" / path.relative_to(base)).read_bytes() == path.read_bytes()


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


def scaled(factor):
    def change(file):
        weights = {name: w * factor for name, w in mx.load(str(file)).items()}
        mx.eval(weights)
        mx.save_safetensors(str(file), weights)

    return change


def cut(file):
    file.write_bytes(file.read_bytes()[:-10])


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("run/adapter_config.json", Path.unlink, "holds no adapter_config"),
        ("run/adapter_config.json", cut, "does not describe adapters"),
        ("run/adapters.safetensors", Path.unlink, "wait for its run to save"),
        ("run/adapters.safetensors", cut, "cannot read"),
        ("run/adapters.safetensors", scaled(float("nan")), "is not finite"),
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


# Stands in for llama.cpp's converter. Its file holds its flags and the weights that it was given.
CONVERTER = """#!/bin/sh
test -f "$1/tokenizer.json" || exit 1
test "$FAIL" && { echo progress; echo "$FAIL" >&2; echo torn > "$3"; exit 1; }
{ echo "$2 $4 $5"; cat "$1/model.safetensors"; } > "$3"
"""


@pytest.fixture
def converter(tmp_path_factory, monkeypatch):
    file = tmp_path_factory.mktemp("bin") / "convert_hf_to_gguf.py"
    file.write_text(CONVERTER)
    file.chmod(0o755)
    monkeypatch.setenv("PATH", f"{file.parent}{os.pathsep}{os.defpath}")


@pytest.mark.usefixtures("converter")
def test_a_gguf_export_that_fails_changes_nothing(tmp_path, monkeypatch):
    argv = [*prepare(tmp_path, **QUANTIZED), "--export-gguf", "--overwrite"]
    argv += ["--save-path", str(tmp_path / "base")]
    assert_refused([*argv, "--gguf-path", "no/x.gguf"], "no folder", tmp_path)
    assert_refused([*argv, "--gguf-path", "../run"], "is a folder", tmp_path)
    assert_refused([*argv, "--format", "peft"], "convert_lora_to_gguf", tmp_path)
    monkeypatch.setenv("FAIL", "unknown tokenizer")
    assert_refused(argv, r"llama.cpp's .* failed \(unknown tokenizer\)", tmp_path)


def test_with_no_converter_nothing_is_written_and_the_commands_are_given(tmp_path, monkeypatch):
    out = tmp_path / "it's; $(here)"
    argv = [*prepare(tmp_path), "--export-gguf", "--save-path", str(out)]
    before = everything_in(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match=r"needs llama\.cpp's") as refusal:
        fuse.main(argv)
    assert everything_in(tmp_path) == before
    lines = [line.partition("error: ")[2] for line in str(refusal.value).splitlines()]
    fuse.main(shlex.split(lines[-2])[1:])
    assert json.loads((out / "config.json").read_text())["architectures"] == ["LlamaForCausalLM"]
    assert shlex.split(lines[-1])[2:] == [str(out), "--outfile", str(out / "ggml-model-f16.gguf")]
    manual = (cluster.ROOT / "docs/using.md").read_text()
    assert all(line in manual for line in lines[1:-2])


@pytest.mark.usefixtures("converter")
@pytest.mark.parametrize(("name", "kind"), [("x.gguf", "transformers"), ("../x.gguf", "mlx")])
def test_the_converter_gets_the_transformers_model_and_its_file_is_put_in_place(
    name, kind, tmp_path
):
    argv = prepare(tmp_path, torch_dtype="bfloat16", **QUANTIZED, **EXPERTS)
    fuse.main([*argv, "--format", "transformers", "--save-path", str(tmp_path / "plain")])
    want = b"--outfile --outtype bf16\n" + (tmp_path / "plain/model.safetensors").read_bytes()
    argv += ["--format", kind, "--save-path", str(tmp_path / "fused")]
    export, file = ["--export-gguf", "--gguf-path", name], tmp_path / "fused" / name
    for _ in range(2):
        fuse.main([*argv, *export])
        assert file.read_bytes() == want
    file.write_bytes(b"another model")
    assert_refused([*argv, *export], "x.gguf would be overwritten", tmp_path)
    fuse.main([*argv, *export, "--overwrite"])
    assert file.read_bytes() == want
    # The folder keeps no GGUF of an earlier fuse.
    fuse.main(argv)
    assert file.exists() == name.startswith("..")
    assert not list(tmp_path.rglob("fuse-*"))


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


def test_overwrite_leaves_no_file_of_the_other_model_and_all_of_the_users(tmp_path):
    argv = [*prepare(tmp_path), "--save-path"]
    other = write_model(tmp_path / "other", num_hidden_layers=1)
    for name in ("chat_template.jinja", "model-2.safetensors", "notes.txt", "mine.gguf", "a.py"):
        (other / name).write_text("there before")
    fuse.main([*argv, str(other), "--overwrite"])
    fuse.main([*argv, str(tmp_path / "new")])
    users = dict.fromkeys(("notes.txt", "mine.gguf", "a.py"), b"there before")
    assert contents(other) == contents(tmp_path / "new") | users


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("run/adapters.safetensors", scaled(2)),
        ("base/model.safetensors", scaled(2)),
        ("out/model.safetensors", scaled(2)),
        ("out/README.md", lambda file: file.write_text("my card")),
        ("out/fused_from.json", cut),
    ],
)
def test_only_an_untouched_fuse_of_this_run_and_base_is_replaced_unasked(file, change, tmp_path):
    argv = [*prepare(tmp_path), "--save-path", str(tmp_path / "out")]
    fuse.main(argv)
    change(tmp_path / file)
    assert_refused(argv, "add --overwrite", tmp_path)
    fuse.main([*argv, "--overwrite"])
    want = logits(tmp_path / "base", adapter_path=tmp_path / "run")
    assert mx.allclose(logits(tmp_path / "out"), want, atol=1e-4)


def test_a_run_that_goes_on_is_the_same_run_and_a_new_one_in_its_folder_is_not(tmp_path):
    base, run = write_model(tmp_path / "base", num_hidden_layers=1), tmp_path / "run"
    places, out = ["--model", str(base), "--adapter-path", str(run)], str(tmp_path / "out")
    flags = f"--train --data {DATA} --num-layers 1 --batch-size 1 --val-batches 0 --zero-stage 3"
    flags += " --steps-per-report 1 --max-seq-length 12 --learning-rate 1e-3"

    lora.run([*places, *flags.split(), "--iters", "1"])
    fuse.main([*places, "--save-path", out])
    first = contents(tmp_path / "out")
    lora.run([*places, *flags.split(), "--iters", "2", "--resume"])
    again = [*places, "--model", out, "--save-path", str(tmp_path / "twice")]
    assert_refused(again, "would count twice", tmp_path)
    fuse.main([*places, "--save-path", out])
    assert contents(tmp_path / "out")["model.safetensors"] != first["model.safetensors"]
    # As if mlx_lm.lora, which leaves the reports as they are, had trained in the folder.
    scaled(2)(run / "adapters.safetensors")
    assert_refused([*places, "--save-path", out], "another model or tune", tmp_path)
    lora.run([*places, *flags.split(), "--iters", "2", "--seed", "1"])
    assert_refused([*places, "--save-path", out], "another model or tune", tmp_path)
    fuse.main(again)


def test_no_adapter_is_applied_twice(tmp_path):
    argv, base, run = prepare(tmp_path), tmp_path / "base", tmp_path / "run"
    fuse.main([*argv, "--format", "peft", "--save-path", str(tmp_path / "peft")])
    scaled(2)(shutil.copytree(run, tmp_path / "second") / "adapters.safetensors")
    original = shutil.copyfile(base / "model.safetensors", tmp_path / "original")
    argv += ["--save-path", str(base)]
    assert_refused(argv, "is the base itself", tmp_path)
    argv += ["--overwrite"]
    assert_refused([*argv, "--format", "peft"], "holds the adapters' base", tmp_path)
    fuse.main(argv)
    assert_refused(argv, "would count twice", tmp_path)
    fuse.main([*argv, "--adapter-path", str(tmp_path / "second")])
    for tune in ("run", "second", "peft"):
        again = ["--model", str(base), "--adapter-path", str(tmp_path / tune)]
        assert_refused([*again, "--save-path", str(tmp_path / "out")], "count twice", tmp_path)
        with pytest.raises(SystemExit, match="count twice"):
            generate.main(again)
    assert str(tmp_path) not in (base / "fused_from.json").read_text()
    # The record is of weights that are no longer there.
    shutil.copyfile(original, base / "model.safetensors")
    fuse.main(argv)


@pytest.mark.parametrize("kind", ["peft", "transformers"])
def test_a_runs_folder_takes_only_a_model_for_mlx_lm(kind, tmp_path):
    argv, run = [*prepare(tmp_path), "--overwrite", "--save-path"], tmp_path / "run"
    before = contents(run)
    assert_refused([*argv, str(run), "--format", kind], "holds a run's adapters", tmp_path)
    for _ in range(2):
        fuse.main([*argv, str(run)])
    assert before.items() < contents(run).items()


def test_a_model_that_arrives_during_the_work_is_not_replaced(tmp_path, monkeypatch):
    argv = [*prepare(tmp_path), "--save-path", str(tmp_path / "out")]
    monkeypatch.setattr(fuse.shards, "check_loads", lambda *_: write_model(tmp_path / "out"))
    with pytest.raises(SystemExit, match="another model"):
        fuse.main(argv)
    assert contents(tmp_path / "out") == contents(tmp_path / "base")


def test_only_what_was_written_is_uploaded(tmp_path, monkeypatch):
    uploads = []

    class Hub:
        def create_repo(self, name, exist_ok):
            return SimpleNamespace(repo_id=f"me/{name}")

        def upload_folder(self, repo_id, folder_path, allow_patterns):
            names = filter_repo_objects(os.listdir(folder_path), allow_patterns=allow_patterns)
            uploads.append((repo_id, set(names)))

    monkeypatch.setattr(fuse, "HfApi", Hub)
    out = tmp_path / "out"
    out.mkdir()
    (out / "private.json").write_text("{}")
    fuse.main([*prepare(tmp_path), "--save-path", str(out), "--upload-repo", "tuned"])
    assert uploads == [("me/tuned", set(os.listdir(out)) - {"private.json"})]


def test_an_earlier_fuse_of_the_same_run_is_replaced_with_all_its_files(tmp_path, monkeypatch):
    argv = [*prepare(tmp_path, **QUANTIZED), "--save-path", str(tmp_path / "out")]
    with monkeypatch.context() as patch:
        patch.setattr(utils, "make_shards", lambda weights: [{n: w} for n, w in weights.items()])
        fuse.main(argv)
    for flags in (["--dequantize"], ["--format", "transformers"], [], ["--format", "peft"]):
        if "peft" in flags:  # Adapters are no replacement for a whole model.
            with pytest.raises(SystemExit, match="add --overwrite"):
                fuse.main([*argv, *flags])
            flags.append("--overwrite")
        fuse.main([*argv, *flags])
        fuse.main([*argv, *flags, "--save-path", str(tmp_path / "new")])
        assert contents(tmp_path / "out") == contents(tmp_path / "new")
        shutil.rmtree(tmp_path / "new")


def test_fusing_in_place_is_whole_or_nothing_wherever_it_is_interrupted(tmp_path, monkeypatch):
    base = tmp_path / "base"
    argv = [*prepare(tmp_path, num_hidden_layers=1), "--overwrite", "--save-path", str(base)]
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


def all_weights(folder):
    model = mlx_lm.load(str(folder))[0]
    model.set_dtype(mx.float32)
    weights = tree_flatten(utils.dequantize_model(model).parameters())
    return mx.concatenate([w.flatten() for _, w in sorted(weights)])


def changes(folder):
    """What the adapters add to the base's weights, and what the model in `out` does."""
    model = mlx_lm.load(str(folder / "base"), adapter_path=folder / "run")[0]
    model.set_dtype(mx.float32)
    fused = [(path, m.fuse(dequantize=True)) for path, m in adapters_of(model).items()]
    model.update_modules(tree_unflatten(fused))
    weights = tree_flatten(utils.dequantize_model(model).parameters())
    exact, base = mx.concatenate([w.flatten() for _, w in sorted(weights)]), folder / "base"
    return exact - all_weights(base), all_weights(folder / "out") - all_weights(base)


@pytest.mark.parametrize(
    ("strength", "bits", "told"),
    [(0, 4, None), (0.01, None, "21 in float32"), (10, 8, "21 in 8 bits")],
)
def test_quantized_layers_keep_the_bits_that_their_tune_needs(
    strength, bits, told, tmp_path, capsys
):
    argv = prepare(tmp_path, strength=strength, **QUANTIZED)
    fuse.main([*argv, "--save-path", str(tmp_path / "out")])
    true, kept = changes(tmp_path)
    assert mx.linalg.norm(kept - true) <= 0.05 * mx.linalg.norm(true)
    model, said = mlx_lm.load(str(tmp_path / "out"))[0], capsys.readouterr().err
    assert getattr(model.layers[0].mlp.up_proj, "bits", None) == bits
    assert model.model.embed_tokens.bits == 4
    if told:
        fused, base = (
            size_text(sum(w.nbytes for w in stored(tmp_path / name).values()))
            for name in ("out", "base")
        )
        assert f"{told}. The weights take {fused}, and the base's {base}." in said
    else:
        assert not said and stored(tmp_path / "out").keys() == stored(tmp_path / "base").keys()


@pytest.mark.parametrize(("dtype", "strength"), [("bfloat16", 0.01), ("float16", 0.001)])
@pytest.mark.parametrize("nearest", [False, True])
def test_a_tune_smaller_than_the_dtypes_step_survives(
    dtype, strength, nearest, tmp_path, monkeypatch
):
    if nearest:  # As mlx-lm rounds.
        monkeypatch.setattr(rounding, "_HARMLESS_LOSS", float("inf"))
    argv = prepare(tmp_path, strength=strength, torch_dtype=dtype, hidden_size=64)
    fuse.main([*argv, "--save-path", str(tmp_path / "out")])
    assert {w.dtype for w in stored(tmp_path / "out").values()} == {getattr(mx, dtype)}
    true, kept = changes(tmp_path)
    share = (true @ kept / (true @ true)).item()
    assert share < 0.8 if nearest else share == pytest.approx(1, abs=0.03)
    step = mx.finfo(getattr(mx, dtype)).eps * mx.abs(all_weights(tmp_path / "out"))
    assert mx.all(mx.abs(kept - true) <= step + 1e-7)


def test_a_large_tune_is_rounded_to_the_nearest():
    base = mx.random.normal((64, 256), mx.bfloat16, key=mx.random.key(1))
    tuned = base + 0.1 * mx.random.normal(base.shape, key=mx.random.key(2))
    got, nearest = rounding.rounded(tuned, base, mx.bfloat16), tuned.astype(mx.bfloat16)
    assert mx.array_equal(mx.abs(got - tuned), mx.abs(nearest - tuned))


def test_the_merged_layers_that_a_run_saves_keep_a_small_tune():
    model = models.tuned(models.llama(layers=1, width=128, dtype=mx.bfloat16), "lora")
    adapter = model.layers[0].mlp.up_proj
    adapter.lora_b = mx.random.normal(adapter.lora_b.shape) * 2e-4
    saved = merged(model)["model.layers.0.mlp.up_proj"](adapter)["weight"]
    true = adapter.scale * (adapter.lora_a @ adapter.lora_b).T
    ours, stocks = (
        (true * (weight.astype(mx.float32) - adapter.linear.weight)).sum() / (true * true).sum()
        for weight in (saved, adapter.fuse().weight)
    )
    assert saved.dtype == mx.bfloat16 and abs(ours - 1) < 0.05 and stocks < 0.8


@pytest.mark.parametrize("flags", [[], ["--dequantize"], ["--format", "transformers"]])
def test_nvfp4_experts_keep_their_global_scale(flags, tmp_path):
    argv, base = prepare(tmp_path, **EXPERTS), tmp_path / "base"
    fuse.main([*argv, "--save-path", str(tmp_path / "exact")])
    model, config = utils.quantize_model(
        *utils.load_model(base), 16, 4, mode="nvfp4", global_scale=True
    )
    utils.save_model(base, model)
    utils.save_config(config, base / "config.json")
    assert any(name.endswith(".global_scale") for name in stored(base))
    fuse.main([*argv, *flags, "--save-path", str(tmp_path / "out")])
    # Only a GPU computes with such a scale, so the reference is the model before quantizing.
    got, want = (all_weights(tmp_path / name) for name in ("out", "exact"))
    assert mx.linalg.norm(got - want) < 0.12 * mx.linalg.norm(want)
    assert (got @ want / (want @ want)).item() == pytest.approx(1, abs=0.02)


def test_latent_attention_is_dequantized(tmp_path):
    widths = ["q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"]
    config = dict.fromkeys([*widths, "moe_intermediate_size"], 32) | {"n_routed_experts": 4}
    argv = prepare(tmp_path, model_type="glm4_moe_lite", **config, **QUANTIZED)
    assert any(name.endswith("embed_q.scales") for name in stored(tmp_path / "base"))
    fuse.main([*argv, "--dequantize", "--save-path", str(tmp_path / "out")])
    assert {w.dtype for w in stored(tmp_path / "out").values()} == {mx.float32}
    want = logits(tmp_path / "base", adapter_path=tmp_path / "run")
    assert mx.allclose(logits(tmp_path / "out"), want, atol=1e-4)


def test_each_expert_leaves_under_its_published_name(tmp_path):
    argv = [*prepare(tmp_path, **EXPERTS), "--save-path"]
    fuse.main([*argv, str(tmp_path / "mlx")])
    fuse.main([*argv, str(tmp_path / "out"), "--format", "transformers"])
    block, got = "model.layers.1.block_sparse_moe", stored(tmp_path / "out")
    want = stored(tmp_path / "mlx")[f"{block}.switch_mlp.up_proj.weight"][2]
    assert mx.array_equal(got[f"{block}.experts.2.w3.weight"], want)
    assert not any("switch_mlp" in name for name in got)


@pytest.mark.parametrize("flag", ["--format=transformers", "--format=peft", "--export-gguf"])
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "starcoder2"}, "how Hugging Face lays out starcoder2"),
        ({"rope_traditional": True}, "no rope_traditional"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, "rope_parameters"),
    ],
)
def test_what_transformers_would_compute_otherwise_is_refused(flag, config, message, tmp_path):
    argv = [*prepare(tmp_path, **config), flag, "--save-path", str(tmp_path / "out")]
    assert_refused(argv, message, tmp_path)


@pytest.mark.parametrize(
    ("config", "kind", "keys", "message"),
    [
        ({}, "full", None, "holds whole weights"),
        ({}, "lora", ["model.embed_tokens"], "also the head"),
        (EXPERTS, "dora", ["block_sparse_moe.gate"], "has DoRA on"),
        (EXPERTS, "lora", ["block_sparse_moe.switch_mlp.up_proj"], "which peft joins"),
    ],
)
def test_a_tune_that_peft_cannot_hold_is_refused(config, kind, keys, message, tmp_path):
    argv, run = prepare(tmp_path, **config), tmp_path / "run/adapters.safetensors"
    model = mlx_lm.load(str(tmp_path / "base"))[0]
    if keys:
        settings = {"rank": 2, "scale": 1.0, "dropout": 0.0, "keys": keys}
        linear_to_lora_layers(model.freeze(), -1, settings, use_dora=kind == "dora")
    mx.save_safetensors(str(run), dict(tree_flatten(model.trainable_parameters())))
    write_adapter_config(model, run)
    argv += ["--format", "peft", "--save-path", str(tmp_path / "out")]
    assert_refused(argv, f"{message}.*use --format transformers", tmp_path)


def test_dropped_vision_weights_are_told_of_and_never_destroyed(tmp_path, capsys):
    argv = [*prepare(tmp_path, model_type="mistral3", text_config=CONFIG), "--save-path"]
    fuse.main([*argv, str(tmp_path / "text")])
    assert "vision" not in capsys.readouterr().err
    tower = {"vision_tower.patch.weight": mx.ones((8, 8))}
    mx.save_safetensors(str(tmp_path / "base/model-tower.safetensors"), tower)
    fuse.main([*argv, str(tmp_path / "out")])
    assert "drops the vision weights" in capsys.readouterr().err
    assert_refused([*argv, str(tmp_path / "base"), "--overwrite"], "would destroy them", tmp_path)


def growth(argv, ours):
    """On a rank: how far the resident size rises above what the imports and tokenizer took."""
    utils.load_tokenizer(argv[1])
    if not ours and "--format" in argv:
        argv = argv[: argv.index("--format")]
    before, sys.argv = psutil.Process().memory_info().rss, ["fuse", *argv]
    (fuse if ours else stock).main()
    with open("/proc/self/status") as status:
        return int(status.read().partition("VmHWM:")[2].split()[0]) * 1024 - before


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak resident size from /proc")
@pytest.mark.parametrize(
    ("config", "more"),
    [
        ({}, []),
        pytest.param({"torch_dtype": "bfloat16"}, [], marks=pytest.mark.slow),
        pytest.param(EXPERTS, ["--format", "transformers"], marks=pytest.mark.slow),
        pytest.param(QUANTIZED, [], marks=pytest.mark.slow),
        pytest.param(QUANTIZED, ["--dequantize"], marks=pytest.mark.slow),
    ],
)
def test_the_resident_size_grows_by_less_than_a_quarter_of_the_model(config, more, tmp_path):
    # MLX's lazy graph takes half a megabyte a block. At each width a block is 8 MB or more.
    width, depth = (1024, 48) if "quantization" in config else (512, 24)
    if "torch_dtype" in config:
        width = 768
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": depth}
    argv = [*prepare(tmp_path, **sizes, **config), *more]
    size = (tmp_path / "base/model.safetensors").stat().st_size
    ours, theirs = (
        cluster.launch(1, growth, tmp_path, argv, own, env=FREES_AS_METAL)[0]
        for own in (True, False)
    )
    print(f"of the model: {ours / size:.3f}, and stock {theirs / size:.3f}")
    assert ours < size / 4 < theirs
