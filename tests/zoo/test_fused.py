"""What `sharded_lm.fuse` writes loads in mlx-lm, and gives the logits of the base with adapters.

The whole table: `pytest tests/zoo/test_fused.py -m "slow or not slow"`.
"""

import json

import mlx.core as mx
import pytest
from mlx import nn, optimizers
from mlx.utils import tree_flatten
from mlx_lm import utils
from mlx_lm.lora import CONFIG_DEFAULTS
from mlx_lm.tuner.utils import linear_to_lora_layers

from sharded_lm import fuse
from sharded_lm.fusing import job, layers
from tests.support.marks import slow
from tests.zoo.configs import CONFIGS, NO_LORA, UNTRAINABLE
from tests.zoo.folders import write_zoo_model

# The base's bits, and the flags.
FORMS = {"dense": (None, []), "quantized": (8, []), "dequantized": (4, ["--dequantize"])}
BY_DEFAULT = {("gemma2", "dense"), ("mixtral", "quantized"), ("qwen3", "dequantized")}
NAMES = [name for name in CONFIGS if name not in UNTRAINABLE and name not in NO_LORA]
# What mlx-lm itself cannot do with the base, and a word of its error.
NO_BASE = {("gear", form): "layer_types" for form in FORMS}
for form in ("quantized", "dequantized"):
    NO_BASE |= {
        ("afm7", form): "mode",
        ("llama4_text", form): "matmul",
        ("seed_oss", form): "matmul",
    }
# What fuse refuses, since mlx-lm would not load it as it was written, and a part of the reason.
REFUSED = {
    ("baichuan_m1", "dequantized"): "changes lm_head.weight as it loads",
    ("prism_hadamard_qwen35", "dequantized"): "HadamardQuantizedLinear, for which no plain matrix",
}
CASES = [(n, f) for n in NAMES for f in FORMS if (n, f) not in NO_BASE | REFUSED]
TOKENS = [[3, 9, 27, 17, 51, 25, 11, 33, 35, 41]]


def logits(model):
    model.eval()
    # phi3small gives its unused words minus infinity.
    return model(mx.array(TOKENS))[..., :64]


def tune(model, folder):
    """Gives `model` adapters that are not zero, and writes them as a run would."""
    settings = {"num_layers": -1, "lora_parameters": {"rank": 4, "scale": 4.0, "dropout": 0.0}}
    model.freeze()
    linear_to_lora_layers(model, -1, settings["lora_parameters"])
    adapters = {
        name: weight + mx.random.normal(weight.shape, scale=0.02)
        for name, weight in tree_flatten(model.trainable_parameters())
    }
    model.load_weights(list(adapters.items()), strict=False)
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), adapters)
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def error_of_fusing(name, form, folder):
    """The fused model's distance from the tuned one, as a share of the base's distance."""
    mx.disable_compile()
    bits, flags = FORMS[form]
    if "quantization" in CONFIGS[name]:  # It comes quantized, and takes no other form.
        bits = None
    write_zoo_model(folder / "base", name, bits=bits)
    model = utils.load_model(folder / "base")[0]
    base = logits(model)
    tune(model, folder / "run")
    places = ["--model", folder / "base", "--adapter-path", folder / "run"]
    fuse.main([*map(str, places), "--save-path", str(folder / "fused"), *flags])
    want, got = logits(model), logits(utils.load(str(folder / "fused"))[0])
    errors, effects = (mx.linalg.norm(other - want, axis=-1)[0] for other in (got, base))
    if form == "quantized":  # Rounding can send a token to another expert: leave the worst out.
        errors = mx.sort(errors)[:-1]
    return (mx.linalg.norm(errors) / mx.linalg.norm(effects)).item()


@pytest.mark.parametrize(
    ("name", "form"),
    [case if case in BY_DEFAULT else slow(*case) for case in CASES],
)
def test_the_fused_model_gives_the_tuned_logits(name, form, tmp_path):
    # The adapters move a weight by a tenth of its range. Quantizing to 8 bits moves it by up to
    # 1/510 of that range, which is 2% of theirs. Otherwise only float32 rounds.
    assert error_of_fusing(name, form, tmp_path) < (0.1 if form == "quantized" else 1e-3)


def test_the_measure_notices_adapters_that_were_not_fused(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "load_adapters", lambda *_: None)
    assert error_of_fusing("llama", "quantized", tmp_path) > 0.8


def train(model, folder):
    """Twenty updates with mlx-lm's defaults, on every block."""
    settings = {"num_layers": -1, "lora_parameters": CONFIG_DEFAULTS["lora_parameters"]}
    model.freeze()
    linear_to_lora_layers(model, -1, settings["lora_parameters"])
    model.train()
    row, optimizer = mx.array(TOKENS), optimizers.Adam(CONFIG_DEFAULTS["learning_rate"])

    def loss():
        return nn.losses.cross_entropy(model(row[:, :-1])[..., :64], row[:, 1:]).mean()

    for _ in range(20):
        optimizer.update(model, nn.value_and_grad(model, loss)()[1])
        mx.eval(model.parameters(), optimizer.state)
    folder.mkdir()
    adapters = dict(tree_flatten(model.trainable_parameters()))
    mx.save_safetensors(str(folder / "adapters.safetensors"), adapters)
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def in_float32(folder):
    model = utils.load_model(folder)[0]
    model.set_dtype(mx.float32)
    return model


def error_of_a_short_tune(name, bits, folder):
    """On a bfloat16 base, quantized or not, and as a share of what the tune changed.

    The models compute in float32, so it is the error of the stored weights alone.
    """
    mx.disable_compile()
    comes_quantized = "quantization" in CONFIGS[name]
    write_zoo_model(folder / "base", name, "bfloat16", None if comes_quantized else bits)
    model = in_float32(folder / "base")
    base = logits(model)
    train(model, folder / "run")
    places = ["--model", folder / "base", "--adapter-path", folder / "run"]
    fuse.main([*map(str, places), "--save-path", str(folder / "fused")])
    want, got = logits(model), logits(in_float32(folder / "fused"))
    # The median token, since rounding can send one to another expert.
    error, effect = (mx.median(mx.linalg.norm(other - want, axis=-1)) for other in (got, base))
    print(f"{name}, {bits or 16} bits: error {(error / effect).item():.3f}")
    return (error / effect).item()


SHORT_TUNES = [
    (name, bits)
    for name in NAMES
    for bits, form in ((None, "dense"), (4, "quantized"))
    if (name, form) not in NO_BASE
]


@pytest.mark.parametrize(
    ("name", "bits"), [case if case[0] == "llama" else slow(*case) for case in SHORT_TUNES]
)
@pytest.mark.usefixtures("short_rows")
def test_a_short_tune_survives(name, bits, tmp_path):
    assert error_of_a_short_tune(name, bits, tmp_path) < 0.1


def test_the_measure_notices_a_tune_that_is_rounded_to_four_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "_HARMLESS_ERROR", float("inf"))
    monkeypatch.setattr(layers, "eight_bits", lambda _: {"group_size": 32, "bits": 4})
    assert error_of_a_short_tune("llama", 4, tmp_path) > 0.2


@pytest.mark.parametrize(("name", "form"), REFUSED)
def test_a_model_that_would_not_load_as_written_is_refused(name, form, tmp_path):
    with pytest.raises(SystemExit, match=REFUSED[name, form]):
        error_of_fusing(name, form, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"base", "run"}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "form"), NO_BASE)
def test_bases_left_out_fail_in_mlx_lm_itself(name, form, tmp_path):
    with pytest.raises(Exception, match=NO_BASE[name, form]):
        write_zoo_model(tmp_path, name, bits=FORMS[form][0])
        logits(utils.load(str(tmp_path))[0])
