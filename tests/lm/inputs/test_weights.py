"""A file of weights is used whole or refused: as a start, under `--test`, and in fuse."""

import json
import shutil

import mlx.core as mx
import pytest

from sharded_lm import fuse, lora
from sharded_lm.inputs.errors import InputError
from sharded_optim.testing import run_ranks
from tests.support.checkpoints import raw
from tests.support.tiny_model import DATA, write_model

WEIGHTS, CONFIG = "adapters.safetensors", "adapter_config.json"
LAYER = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), num_hidden_layers=2)


def command(model, out, flags, ranks=1):
    argv = f"--model {model} --data {DATA} --adapter-path {out} --num-layers -1 --optimizer sgd"
    argv += " --iters 1 --batch-size 2 --val-batches 0 --test-batches 1 --max-seq-length 12"
    argv += f" --zero-stage 3 --learning-rate 0.05 {flags}"
    run_ranks(ranks, lambda _: lora.run(argv.split()))


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    command(model, folder, "--train --save-every 1 --keep-best --val-batches 1")
    return folder


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def rewrite(file, change):
    weights = change(mx.load(str(file)))
    mx.eval(weights)
    mx.save_safetensors(str(file), weights)


def with_(name, value):
    return lambda file: rewrite(file, lambda weights: weights | {name: value})


def without(part):
    return lambda file: rewrite(file, lambda old: {n: w for n, w in old.items() if part not in n})


def renamed(file):
    rewrite(file, lambda weights: {f"base_model.{name}": w for name, w in weights.items()})


FAULTS = {
    "another rank": (with_(f"{LAYER}.lora_a", mx.zeros((32, 4))), r"shape \(32, 4\), where"),
    "integers": (with_(f"{LAYER}.lora_a", mx.zeros((32, 8), mx.int32)), "int32, where"),
    "other names": (renamed, "base_model.* and 27 more, for which there is no place"),
    "a deeper model": (with_("model.layers.2.mlp.up_proj.lora_a", mx.zeros(1)), "no place"),
    "DoRA": (with_(f"{LAYER}.m", mx.ones(64)), r"up_proj\.m, for which there is no place"),
    "merged": (with_(f"{LAYER}.weight", mx.zeros((64, 32))), "merged layers|no place"),
    "empty": (without("model"), "holds no named weights"),
    "cut": (lambda file: file.write_bytes(file.read_bytes()[:-1]), "cannot read"),
    "text": (lambda file: file.write_text("version https://git-lfs"), "cannot read"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_file_that_does_not_fit_is_refused_wherever_it_is_loaded(fault, model, run, tmp_path):
    damage, message = FAULTS[fault]
    damage(run / WEIGHTS)
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    with pytest.raises(InputError, match=f"--resume-adapter-file: .*({message})"):
        command(model, run, f"--train --resume-adapter-file {run / WEIGHTS}")
    with pytest.raises(InputError, match=f"--adapter-path: .*({message})"):
        command(model, run, "--test")
    with pytest.raises(SystemExit, match=f"--adapter-path: .*({message})"):
        fuse.main(f"--model {model} --adapter-path {run} --save-path {tmp_path / 'out'}".split())
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before


def test_every_rank_hears_of_one_ranks_bad_start(model, run, trained, tmp_path):
    renamed(run / WEIGHTS)

    def on_rank(_):
        start = (trained, run)[mx.distributed.init().rank()] / WEIGHTS
        argv = f"--model {model} --data {DATA} --adapter-path {tmp_path / 'out'} --train"
        with pytest.raises(Exception, match="no place"):
            lora.run(f"{argv} --num-layers -1 --zero-stage 3 --resume-adapter-file {start}".split())
        return True

    assert run_ranks(2, on_rank) == [True, True]


def test_a_start_with_weights_that_the_run_would_not_save_is_refused(model, run, tmp_path):
    with_("model.norm.weight", mx.full(32, 2.0))(run / WEIGHTS)
    flags = f"--train --resume-adapter-file {run / WEIGHTS} --learning-rate 1e-20"
    with pytest.raises(InputError, match=r"model\.norm\.weight, which this run does not train"):
        command(model, tmp_path / "out", flags)
    command(model, tmp_path / "out", f"{flags} --trainable model.norm")
    assert mx.load(str(tmp_path / "out" / WEIGHTS))["model.norm.weight"].tolist() == [2.0] * 32


def test_a_start_with_fewer_layers_or_another_scale_is_told_of(model, run, tmp_path):
    flags = f"--train --resume-adapter-file {run / WEIGHTS}"
    without("layers.0")(run / WEIGHTS)
    (run / CONFIG).write_text(json.dumps({"lora_parameters": {"scale": 2}}))
    with pytest.warns() as caught:
        command(model, tmp_path / "out", flags)
    told = " ".join(str(warning.message) for warning in caught)
    assert "and 13 more, which will start as in a new run" in told
    assert "has the scale 2, and this run has 20" in told


def test_half_an_adapter_is_not_tested(model, run):
    without("layers.0")(run / WEIGHTS)
    command(model, run, "--test")
    without(f"{LAYER}.lora_a")(run / WEIGHTS)
    with pytest.raises(InputError, match=f"lacks {LAYER}.lora_a"):
        command(model, run, "--test")


@pytest.mark.parametrize(
    ("name", "flags", "ranks"),
    [
        (WEIGHTS, "--zero-stage 0", 1),
        (WEIGHTS, "--offload all", 1),
        (f"0000001_{WEIGHTS}", "--save-every 1 --offload frozen", 2),
        (f"best/{WEIGHTS}", "--keep-best --val-batches 1", 2),
    ],
)
def test_a_start_in_the_runs_own_folder_is_used_and_kept(
    name, flags, ranks, model, run, trained, tmp_path
):
    flags = f"--train {flags} --resume-adapter-file"
    command(model, tmp_path / "elsewhere", f"{flags} {trained / name}", ranks)
    command(model, run, f"{flags} {run / name}", ranks)
    assert raw(run / WEIGHTS) == raw(tmp_path / "elsewhere" / WEIGHTS) != raw(trained / WEIGHTS)
    assert raw(run / "earlier-1" / name) == raw(trained / name)
