"""The main file of a run that trains adapters and other weights: what it holds and costs."""

import gc

import mlx.core as mx
import psutil
import pytest

from sharded_optim.checkpoint import tensorfile
from tests.support.tiny_model import write_model

MIXED = "--iters 1 --save-every 1 --batch-size 2 --max-seq-length 12 --trainable model.norm"


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [(2, "--zero-stage 3"), (2, "--zero-stage 2"), (1, "--offload frozen"), (1, "--offload all")],
)
def test_layers_are_merged_from_unrounded_weights(ranks, flags, command, model):
    out = command(f"{MIXED} --compute-dtype bfloat16 {flags}", ranks=ranks)
    base, saved = (
        mx.load(str(model / "model.safetensors")),
        mx.load(str(out / "adapters.safetensors")),
    )
    apart = mx.load(str(out / "0000001_adapters.safetensors"))
    layers = [name.removesuffix(".lora_a") for name in apart if name.endswith(".lora_a")]
    assert len(layers) == 14
    for layer in layers:
        learnt = 20 * (apart[f"{layer}.lora_a"] @ apart[f"{layer}.lora_b"]).T
        got, want = saved[f"{layer}.weight"], base[f"{layer}.weight"] + learnt
        assert got.dtype == mx.float32
        # A few steps of float32, where one of bfloat16 is about 1e-3.
        assert mx.abs(got - want).max() < 1e-6 < mx.abs(learnt).max()


def test_merged_dora_layers_have_the_models_dtype(command, tmp_path):
    half = write_model(tmp_path / "half", torch_dtype="bfloat16", num_hidden_layers=1)
    out = command(f"{MIXED} --model {half} --fine-tune-type dora", ranks=2)
    assert {w.dtype for w in mx.load(str(out / "adapters.safetensors")).values()} == {mx.bfloat16}


def test_open_files_do_not_grow_with_depth_under_offload(command, tmp_path, monkeypatch):
    raw_bytes, counts = tensorfile.raw_bytes, []

    def counting(array):
        counts.append(psutil.Process().num_fds())
        return raw_bytes(array)

    monkeypatch.setattr(tensorfile, "raw_bytes", counting)
    opened = []
    for depth in (1, 5):
        model = write_model(tmp_path / f"model{depth}", num_hidden_layers=depth)
        counts.clear()
        gc.collect()
        before = psutil.Process().num_fds()
        command(f"{MIXED} --model {model} --offload frozen", out=f"out{depth}")
        opened.append(max(counts) - before)
    assert opened[1] <= opened[0] + 2 <= 20
