"""`sharded_lm.generate` gives the text of `mlx_lm.generate`, within a budget."""

import contextlib
import gc
import json
import os
import re
import subprocess
import sys
import zlib
from collections import namedtuple

import mlx.core as mx
import numpy as np
import psutil
import pytest
from mlx.utils import tree_flatten
from mlx_lm import cache_prompt, utils
from mlx_lm.tuner.utils import linear_to_lora_layers

from sharded_lm import generate, lora
from sharded_lm.generating import budget, session, streaming
from sharded_lm.generating.needs import stock
from sharded_optim.disk.reader import Reader
from sharded_optim.plan.sizes import parse_size
from tests.support import cluster
from tests.support.marks import FREES_AS_METAL, needs_standin, slow
from tests.support.tiny_model import DATA, write_model

Printed = namedtuple("Printed", "out err")
SMALL = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 8}
SMALL |= {"num_key_value_heads": 1, "num_attention_heads": 4, "tie_word_embeddings": False}
QUANTIZED = {"quantization": {"group_size": 32, "bits": 8}}
EXPERTS = {"model_type": "mixtral", "num_local_experts": 16, "num_experts_per_tok": 2}
EXPERTS |= {"num_hidden_layers": 4, "intermediate_size": 256}


def one_tensor_an_expert(weights):
    """As on the Hub. mlx-lm stacks them, so the model's weight is in no file."""
    for name in [name for name in weights if ".switch_mlp." in name]:
        block, _, rest = name.partition(".switch_mlp.")
        layer, key = rest.split(".")
        theirs = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}[layer]
        for index, expert in enumerate(weights.pop(name)):
            weights[f"{block}.experts.{index}.{theirs}.{key}"] = expert


def two_layers_a_tensor(weights):
    """As Granite's are on the Hub. mlx-lm cuts each in two."""
    for name in [name for name in weights if name.endswith("switch_mlp.gate_proj.weight")]:
        block = name.partition(".switch_mlp.")[0]
        gate, up, down = (
            weights.pop(f"{block}.switch_mlp.{layer}_proj.weight")
            for layer in ("gate", "up", "down")
        )
        weights[f"{block}.input_linear.weight"] = mx.concatenate([gate, up], axis=1)
        weights[f"{block}.output_linear.weight"] = down


GRANITE = {"model_type": "granitemoe", "max_position_embeddings": 512, "rope_theta": 1e4}
GRANITE |= {"attention_bias": False, "logits_scaling": 1.0, "attention_multiplier": 0.2}
GRANITE |= {"embedding_multiplier": 1.0, "residual_multiplier": 1.0, "num_hidden_layers": 8}
# The config, and a change to the file's tensors.
MODELS = {
    "dense": ({}, None),
    "tied": ({"tie_word_embeddings": True}, None),
    "quantized": (QUANTIZED | {"intermediate_size": 2048}, None),
    "experts": (EXPERTS, None),
    "stacked experts": (EXPERTS, one_tensor_an_expert),
    "quantized stacked experts": (EXPERTS | QUANTIZED, one_tensor_an_expert),
    "cut experts": (EXPERTS | GRANITE, two_layers_a_tensor),
}


def write(folder, kind, **sizes):
    config, change = MODELS[kind]
    write_model(folder, **SMALL | config | sizes)
    if change:
        weights = mx.load(str(folder / "model.safetensors"))
        mx.eval(weights)
        change(weights)
        mx.save_safetensors(str(folder / "model.safetensors"), weights)
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return lambda kind: root / kind if (root / kind).exists() else write(root / kind, kind)


def size_of(folder):
    return (folder / "model.safetensors").stat().st_size


def flags(folder, *more):
    return ["--model", str(folder), "--max-tokens", "4", "--verbose", "False", *map(str, more)]


@pytest.fixture
def printed(capsys, monkeypatch):
    """What a command printed. Random weights say little, so the first probabilities are added."""
    seen, make_sampler = [], stock.make_sampler

    def watching(*args, **keywords):
        sampler = make_sampler(*args, **keywords)

        def sample(logprobs):
            if len(seen) < 8:
                seen.append(logprobs)
            return sampler(logprobs)

        return sample

    def take():
        out, err = capsys.readouterr()
        checksum = zlib.crc32(np.array(mx.concatenate(seen).astype(mx.float32)))
        seen.clear()
        return Printed(f"{out}{checksum}", err)

    monkeypatch.setattr(stock, "make_sampler", watching)
    return take


@pytest.fixture
def theirs(printed, monkeypatch):
    def run(argv):
        monkeypatch.setattr(sys, "argv", ["generate", *argv])
        stock.main()
        return printed().out

    return run


@pytest.fixture
def ours(printed):
    """The text, and what was said on stderr. MLX's peak must be within the budget."""

    def run(argv, nbytes):
        gc.collect()
        mx.synchronize(stock.generation_stream)
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        generate.main([*argv, "--memory-budget", str(nbytes)])
        assert mx.get_peak_memory() - before <= nbytes
        return printed()

    return run


def refusal(argv):
    with pytest.raises(SystemExit) as stopped:
        generate.main(argv)
    (line,) = str(stopped.value).splitlines()
    assert line.startswith("sharded_lm.generate: error: ")
    return line


def least_of(argv):
    told = refusal([*argv, "--memory-budget", "1kB"])
    return parse_size(re.search(r"the least is --memory-budget (\w+)", told)[1])


@pytest.mark.parametrize("kind", MODELS)
def test_text_equals_stock_in_a_third_of_the_model(kind, models, ours, theirs):
    argv = flags(models(kind))
    text, told = ours(argv, size_of(models(kind)) // 3)
    assert text == theirs(argv)
    assert re.search(r"Each token reads .* expect about", told)
    assert ("first written to" in told) == (kind == "cut experts")


@pytest.mark.parametrize(
    "kind", ["dense", "stacked experts", slow("quantized"), slow("cut experts")]
)
def test_text_equals_stock_where_graphs_cannot_be_read(kind, models, ours, theirs, monkeypatch):
    monkeypatch.setenv("SHARDED_OPTIM_READ_GRAPHS", "0")
    argv = flags(models(kind))
    text, told = ours(argv, size_of(models(kind)) // 3)
    assert text == theirs(argv)
    assert told.count("cannot be read") == 1 and "first written to" not in told


def test_the_checks_of_text_and_peak_can_fail(models, ours, theirs, monkeypatch):
    argv, third = flags(models("stacked experts")), size_of(models("stacked experts")) // 3
    rows = Reader.rows
    with monkeypatch.context() as patch:
        patch.setattr(Reader, "rows", lambda s, p, r, packed: rows(s, p, r[::-1], packed))
        assert ours(argv, third).out != theirs(argv)
    monkeypatch.setattr(streaming.Lender, "settle", lambda *_: None)
    with pytest.raises(AssertionError):
        ours(flags(models("dense")), size_of(models("dense")) // 3)


def test_a_model_that_fits_is_read_once(models, theirs, printed, bytes_read):
    argv = flags(models("dense"))
    generate.main(argv)
    text, told = printed()
    assert "that is free. Expect about mlx-lm's speed" in told
    assert 0 < sum(bytes_read) <= size_of(models("dense"))
    assert text == theirs(argv)


def test_with_no_budget_it_keeps_to_what_is_free(models, capsys, monkeypatch):
    free = size_of(models("dense")) // 2
    monkeypatch.setattr(budget, "unused_memory", lambda: free)
    generate.main(flags(models("dense")))
    assert "Each token reads" in capsys.readouterr().err
    free = 10**5
    assert "close other programs" in refusal(flags(models("dense")))


def tune(model_folder, folder, kind, keys=None):
    """Writes a run's folder, whose weights change the text."""
    model, _ = utils.load_model(model_folder)
    parameters = {"rank": 2, "scale": 8.0, "dropout": 0.1} | ({"keys": keys} if keys else {})
    model.freeze()
    if kind == "full":
        for block in model.layers[2:]:
            block.unfreeze()
    else:
        linear_to_lora_layers(model, 3, parameters, use_dora=kind == "dora")
    weights = {
        name: weight + mx.random.normal(weight.shape, scale=0.05)
        for name, weight in tree_flatten(model.trainable_parameters())
    }
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    settings = {"fine_tune_type": kind, "num_layers": 3, "lora_parameters": parameters}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize(
    ("kind", "tuning", "keys"),
    [
        ("dense", "lora", None),
        ("dense", "full", None),
        ("tied", "dora", ["model.embed_tokens", "self_attn.v_proj", "mlp.up_proj"]),
        slow("quantized", "dora", ["self_attn.v_proj", "self_attn.o_proj"]),
        ("quantized stacked experts", "lora", None),
    ],
)
def test_text_with_adapters_equals_stock(kind, tuning, keys, models, ours, theirs, tmp_path):
    tune(models(kind), tmp_path, tuning, keys)
    argv = flags(models(kind), "--adapter-path", tmp_path)
    nbytes = max(least_of(argv), size_of(models(kind)) // 3)
    assert nbytes < size_of(models(kind)) / 2
    assert ours(argv, nbytes).out == theirs(argv) != theirs(flags(models(kind)))


@pytest.mark.slow
def test_text_with_a_runs_merged_layers_equals_stock(ours, theirs, tmp_path, capsys):
    base, out = write(tmp_path / "base", "dense", torch_dtype="bfloat16"), tmp_path / "out"
    run = f"--model {base} --data {DATA} --train --iters 1 --batch-size 1 --val-batches 1"
    run += f" --num-layers 4 --learning-rate 0.01 --trainable lm_head --adapter-path {out}"
    lora.run(run.split())
    capsys.readouterr()
    assert "model.layers.7.mlp.up_proj.weight" in mx.load(str(out / "adapters.safetensors"))
    argv = flags(base, "--adapter-path", out)
    assert ours(argv, size_of(base) // 2).out == theirs(argv) != theirs(flags(base))


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("dense", ["--temp", 1, "--top-p", 0.9, "--seed", 7]),
        slow("dense", ["--prompt", "one two " * 60]),
        slow("dense", ["--prompt", "one two " * 9, "--prefill-step-size", 16, "--max-kv-size", 20]),
        slow("dense", ["--kv-bits", 4, "--kv-group-size", 32, "--quantized-kv-start", 0]),
        ("stacked experts", ["--prompt", "one two " * 12]),  # So many tokens are sorted.
        slow("dense", ["--max-tokens", 300, "--temp", 1, "--seed", 1]),
    ],
)
def test_the_least_budget_that_is_named_works(kind, more, models, ours, theirs):
    argv = flags(models(kind), *more)
    least = least_of(argv)
    assert ours(argv, least).out == theirs(argv)
    assert "too small" in refusal([*argv, "--memory-budget", str(least - 10**6 or 1)])


def test_the_budget_covers_the_kv_cache(models):
    short, long = (least_of(flags(models("dense"), "-m", tokens)) for tokens in (10, 20_010))
    cache = 20_000 * SMALL["num_hidden_layers"] * 2 * 32 * 4
    assert cache <= long - short < 1.4 * cache
    short = least_of(flags(models("experts")))
    assert least_of(flags(models("experts"), "-m", 20_010, "--max-kv-size", 256)) <= short


def test_a_draft_model_shares_the_budget(models, ours, theirs):
    argv = flags(models("dense"), "--draft-model", models("tied"), "--temp", 1, "--seed", 3)
    assert ours(argv, 2 * size_of(models("dense")) // 3).out == theirs(argv)


@pytest.mark.slow
def test_a_saved_prompt_is_continued(models, ours, theirs, tmp_path, monkeypatch, capsys):
    saved = ["--prompt-cache-file", str(tmp_path / "prompt.safetensors")]
    argv = ["cache", "--model", str(models("dense")), "--prompt", "one two three", *saved]
    monkeypatch.setattr(sys, "argv", argv)
    cache_prompt.main()
    capsys.readouterr()
    argv = flags(models("dense"), *saved)
    assert ours(argv, size_of(models("dense")) // 3).out == theirs(argv)


@pytest.fixture
def bytes_read(monkeypatch):
    counts, preadv = [], os.preadv

    def counted(*args):
        counts.append(count := preadv(*args))
        return count

    monkeypatch.setattr(os, "preadv", counted)
    return counts


@pytest.mark.parametrize("kind", [slow("experts"), "quantized stacked experts"])
def test_a_token_reads_at_most_a_quarter_of_the_experts(kind, models, ours, bytes_read):
    weights = mx.load(str(models(kind) / "model.safetensors"))
    experts = sum(w.nbytes for name, w in weights.items() if re.search("switch_mlp|experts", name))
    totals = []
    for tokens in (1, 5):
        bytes_read.clear()
        told = ours(flags(models(kind), "-m", tokens), size_of(models(kind)) // 3).err
        totals.append(sum(bytes_read))
    each = (totals[1] - totals[0]) / 4
    print(f"of the experts: {each / experts:.3f}")
    assert 0 < each <= experts / 4
    assert each == pytest.approx(parse_size(re.search(r"reads (\S+ \w+)", told)[1]), rel=0.01)


def test_a_file_that_changes_stops_the_text(tmp_path, monkeypatch):
    file = write(tmp_path, "dense") / "model.safetensors"
    real = stock.generate

    def after_a_write(*args, **keywords):
        with open(file, "r+b") as opened:
            opened.seek(-8, os.SEEK_END)
            opened.write(bytes(8))
        return real(*args, **keywords)

    monkeypatch.setattr(stock, "generate", after_a_write)
    assert f"{file} changed" in refusal(flags(tmp_path, "--memory-budget", size_of(tmp_path) // 3))


@pytest.mark.parametrize(
    ("more", "told"),
    [
        (["--memory-budget", "lots"], "give a size such as 24GB"),
        (["--memory-budget", "0"], "give a size such as 24GB"),
        (["--model", "./absent"], "there is no folder"),
        (["--adapter-path", "absent"], "holds no adapter_config.json"),
        (["--draft-model", "./absent"], "cannot load the model ./absent"),
        (["--prompt-cache-file", "absent.safetensors"], "mlx_lm.cache_prompt"),
        (["--chat-template-config", "{"], "give a JSON object"),
        (["--prefill-step-size", "0"], "give 1 or more"),
        (["--max-tokens", "0"], "-1 for no limit"),
        (["--prompt", "", "--ignore-chat-template"], "it is empty"),
    ],
)
def test_bad_input_gets_one_line(more, told, models):
    assert told in refusal(flags(models("dense"), *more))


@pytest.mark.slow
def test_it_runs_as_a_module(models, theirs):
    argv = flags(models("dense"))
    command = [sys.executable, "-m", "sharded_lm.generate", *argv, "--memory-budget", "3MB"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert done.stdout.strip() and theirs(argv).startswith(done.stdout)


def growth(argv, own):
    """In a new process: the text, and the rise of the resident size and of MLX's memory."""
    utils.load_tokenizer(argv[1])
    mx.eval(mx.ones((64, 64)) @ mx.ones((64, 64)))
    before, sys.argv = psutil.Process().memory_info().rss, ["generate", *argv]
    with open("text", "w") as sys.stdout:
        (generate if own else stock).main()
    sys.stdout = sys.__stdout__
    with open("/proc/self/status") as status, open("text") as text:
        peak = int(status.read().partition("VmHWM:")[2].split()[0]) * 1024
        return text.read(), peak - before, mx.get_peak_memory()


LARGE = {"hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 2048}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak resident size from /proc")
@pytest.mark.parametrize(
    ("kind", "layers"), [("dense", 12), ("quantized", 32), ("stacked experts", 4)]
)
def test_the_resident_size_stays_near_a_third_of_the_model(kind, layers, tmp_path):
    sizes = LARGE | {"num_hidden_layers": layers}
    if "experts" in kind:
        sizes["intermediate_size"] = 512
    folder = write(tmp_path / "model", kind, **sizes)
    argv = flags(folder, "-m", 3, "--ignore-chat-template")
    third = size_of(folder) // 3
    budgeted = [*argv, "--memory-budget", str(third)]
    text, resident, peak = cluster.launch(1, growth, tmp_path, budgeted, True, env=FREES_AS_METAL)[
        0
    ]
    their_text, their_resident, _ = cluster.launch(1, growth, tmp_path, argv, False)[0]
    print(f"budget {third}, MLX {peak}, resident {resident}, stock resident {their_resident}")
    assert text == their_text
    assert peak <= third
    assert resident < 1.2 * third < their_resident


def command(argv, control):
    if control:
        session.MemoryLimit = lambda _: contextlib.nullcontext()
    generate.main(argv)


@needs_standin
@pytest.mark.parametrize("control", [False, slow(True)])
def test_the_budget_covers_the_cache_of_a_gpu(control, models, tmp_path):
    # A short prompt uses another number of experts in each layer, so few buffers are used again.
    argv = flags(models("stacked experts"), "--prompt", "one two " * 3)
    least, log = least_of(argv), tmp_path / "log.jsonl"
    argv += ["--memory-budget", str(least)]
    cluster.launch(1, command, tmp_path, argv, control, env={"MLX_STANDIN_LOG": str(log)})
    assert (json.loads(log.read_text())["footprint"] > least) == control
