"""A file of weights is used whole or refused: as a start, under `--test`, and in fuse."""

import json
import re
import shutil

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.tuner.utils import linear_to_lora_layers

from sharded_lm import fuse, generate, lora
from sharded_lm.inputs.errors import InputError
from sharded_lm.inputs.weights import load_adapters, load_start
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


PEFT_WEIGHTS, PEFT_LAYER = "adapter_model.safetensors", f"base_model.model.{LAYER}"


@pytest.fixture(scope="module")
def exported(model, trained, tmp_path_factory):
    """tests/lm/test_exports.py holds that peft reads this folder, and writes such ones."""
    folder = tmp_path_factory.mktemp("exported")
    fuse.main(
        f"--model {model} --adapter-path {trained} --save-path {folder} --format peft".split()
    )
    return folder


@pytest.fixture
def pefts(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "pefts")


def test_pefts_folder_is_tested_and_run_as_the_run_that_it_came_from(model, trained, pefts, capsys):
    def loss(folder, flags="", ranks=1):
        command(model, trained, f"--test {flags} --adapter-path={folder}", ranks)
        return re.findall(r"Test loss \S+", capsys.readouterr().out)

    assert loss("") != loss(trained) == loss(pefts, ranks=2) == loss(pefts, "--offload frozen")
    texts = []
    for folder in (trained, pefts):
        generate.main(f"--model {model} --adapter-path {folder} -m 6 --verbose F".split())
        texts.append(capsys.readouterr().out.splitlines()[-1])
    assert texts[0] == texts[1]


@pytest.mark.parametrize(
    ("file", "ranks", "flags"),
    [("", 2, ""), ("", 1, "--offload all"), (PEFT_WEIGHTS, 1, "--zero-stage 0")],
)
def test_a_run_starts_from_pefts_adapters_as_from_its_own(
    file, ranks, flags, model, trained, pefts, tmp_path
):
    for name, start in {"own": trained / WEIGHTS, "theirs": pefts / file}.items():
        command(model, tmp_path / name, f"--train {flags} --resume-adapter-file {start}", ranks)
    own, theirs = (mx.load(str(tmp_path / name / WEIGHTS)) for name in ("own", "theirs"))
    assert all(mx.allclose(theirs[name], own[name], atol=1e-7) for name in own)


@pytest.mark.parametrize("flags", ["", "--zero-stage 0", "--resume-adapter-file {}"])
def test_no_run_writes_into_pefts_folder(flags, model, pefts):
    before = {file: file.read_bytes() for file in pefts.iterdir()}
    with pytest.raises(InputError, match="holds PEFT's adapters"):
        command(model, pefts, f"--train {flags.format(pefts)}")
    assert {file: file.read_bytes() for file in pefts.iterdir()} == before


def test_a_start_that_is_no_file_and_not_pefts_folder_is_refused(model, trained, tmp_path):
    for start, message in {trained: "name a file in it", tmp_path / "x": "no file"}.items():
        with pytest.raises(InputError, match=message):
            command(model, tmp_path / "out", f"--train --resume-adapter-file {start}")


def test_a_fused_model_is_not_tested_or_trained_with_its_adapters_again(
    model, trained, pefts, tmp_path
):
    fused, out = tmp_path / "fused", tmp_path / "out"
    fuse.main(f"--model {model} --adapter-path {trained} --save-path {fused}".split())
    for folder in (trained, pefts):
        with pytest.raises(InputError, match="would count twice"):
            command(fused, folder, "--test")
    for start in (trained / f"0000001_{WEIGHTS}", trained / "best" / WEIGHTS, pefts):
        with pytest.raises(InputError, match="would count twice"):
            command(fused, out, f"--train --resume-adapter-file {start}")
    command(fused, out, "--train")
    command(fused, out, "--test")


def test_a_start_of_a_lower_rank_and_another_scale_is_the_same_model(model, trained, pefts):
    def started(rank, layers=-1):
        start = mlx_lm.load(str(model))[0].freeze()
        linear_to_lora_layers(start, layers, {"rank": rank, "scale": 3.0, "dropout": 0.0})
        load_start(start, str(pefts))
        return start

    tokens, start = mx.array([[5, 6, 7]]), started(12)
    want = mlx_lm.load(str(model), adapter_path=trained)[0](tokens)
    assert mx.allclose(start(tokens), want, atol=1e-5)
    # The spare ranks can learn.
    assert mx.all(start.layers[0].mlp.up_proj.lora_a != 0)
    for narrow in ({"rank": 4}, {"rank": 8, "layers": 1}):
        with pytest.raises(InputError, match=r"num_layers: 2 and lora_parameters: {rank: 8, keys"):
            started(**narrow)


def setting(**changes):
    def change(file):
        config = file.with_name(CONFIG)
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))

    return change


PEFT_FAULTS = {
    "another method": (setting(peft_type="IA3"), "sets peft_type to 'IA3'"),
    "PiSSA": (setting(init_lora_weights="pissa"), "sets init_lora_weights to 'pissa'"),
    "aLoRA": (setting(alora_invocation_tokens=[5]), "sets alora_invocation_tokens"),
    "a later variant": (setting(use_xlora2=True), "sets use_xlora2"),
    "no alpha": (setting(lora_alpha=None), "does not describe PEFT's adapters"),
    "no magnitudes": (setting(use_dora=True), "lora_magnitude_vector is missing"),
    "half": (without("layers.1.mlp.up_proj.lora_B"), "up_proj.lora_B is missing"),
    "two ranks": (with_(f"{PEFT_LAYER}.lora_A.weight", mx.zeros((3, 32))), "have the shapes"),
    "wider": (with_(f"{PEFT_LAYER}.lora_A.weight", mx.zeros((8, 48))), r"shape \(48, 8\), where"),
    "tied": (with_("base_model.model.lm_head.weight", mx.zeros((448, 32))), "its head as well"),
    "a classifier": (with_("base_model.model.score.weight", mx.zeros((2, 32))), "no place"),
    "pickled": (lambda file: file.rename(file.with_suffix(".bin")), "safe_serialization=True"),
}


@pytest.mark.parametrize("fault", PEFT_FAULTS)
def test_pefts_adapters_that_would_compute_something_else_are_refused(fault, model, pefts):
    damage, message = PEFT_FAULTS[fault]
    damage(pefts / PEFT_WEIGHTS)
    with pytest.raises(InputError, match=f"--adapter-path: .*{message}"):
        load_adapters(mlx_lm.utils.load_model(model)[0], str(pefts))


def test_pefts_adapters_for_an_unknown_architecture_are_refused_by_name(pefts, tmp_path):
    other = mlx_lm.utils.load_model(write_model(tmp_path / "other", model_type="starcoder2"))[0]
    with pytest.raises(InputError, match="lays out starcoder2"):
        load_adapters(other, str(pefts))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_pefts_config_is_read_as_an_editor_saves_it(encoding, model, trained, pefts):
    (pefts / CONFIG).write_text((pefts / CONFIG).read_text(), encoding, newline="\r\n")
    loaded, tokens = mlx_lm.utils.load_model(model)[0], mx.array([[5, 6, 7]])
    load_adapters(loaded, str(pefts))
    want = mlx_lm.load(str(model), adapter_path=trained)[0](tokens)
    assert mx.allclose(loaded(tokens), want, atol=1e-5)
