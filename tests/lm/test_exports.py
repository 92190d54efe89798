"""transformers and peft load what `sharded_lm.fuse` writes, and we load what peft writes.

These need the extra `peers`.
"""

import json
import warnings

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm import utils
from mlx_lm.tuner.utils import linear_to_lora_layers

from sharded_lm import fuse
from sharded_lm.compat.hugging_face import ARCHITECTURES
from sharded_lm.fusing import as_peft
from sharded_lm.inputs.weights import load_adapters, load_start
from sharded_lm.training.folder import write_adapter_config
from tests.support.tiny_model import write_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

TOKENS = [[3, 9, 27, 17, 51, 25, 11, 33, 35, 41, 8, 60]]
COMMON = {
    "vocab_size": 448,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e4,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
    **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 0),
}
GEMMA = COMMON | {
    "model_type": "gemma3_text",
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 16,
    "sliding_window": 4,
    "sliding_window_pattern": 3,
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 16}
TOWER |= {"num_attention_heads": 2, "patch_size": 8}
CONFIGS = {
    "gemma3": {
        "text_config": GEMMA,
        "vision_config": TOWER,
        "vocab_size": 448,
        "mm_tokens_per_image": 4,
    },
    "gemma3_text": GEMMA,
    "llama": COMMON | {"tie_word_embeddings": True},
    "mistral": COMMON | {"sliding_window": None},
    "mixtral": COMMON | {"num_local_experts": 3, "num_experts_per_tok": 2},
    "phi3": COMMON | {"original_max_position_embeddings": 64},
    "qwen2": COMMON,
    "qwen3": COMMON,
    # With 32, an expert's gate_up_proj is square, and a transposed one would fit.
    "qwen3_moe": COMMON
    | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    | {"decoder_sparse_step": 1, "mlp_only_layers": [1], "norm_topk_prob": True},
}


def publish(name, folder):
    """A base that transformers has saved, with a config as the Hub's have it."""
    import torch
    import transformers

    write_model(folder)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name] | {"model_type": name}))
    text = (folder / "config.json").read_text()
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():  # Norms and biases start as constants.
            parameter += 0.02 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(text)
    return folder


def in_transformers(folder):
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    return model


def in_peft(base, adapters):
    import peft

    return peft.PeftModel.from_pretrained(in_transformers(base), adapters)


def theirs(model):
    import torch

    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor(TOKENS)).logits.numpy()


def ours(model):
    return np.array(model.eval()(mx.array(TOKENS)))


def error(got, want, base):
    """As a share of what the tune changed."""
    return np.linalg.norm(got - want) / np.linalg.norm(want - base)


def tune(model, folder, kind="lora", keys=None):
    """Adapters that are not zero on the last two blocks, written as a run would."""
    mx.random.seed(0)
    settings = {"rank": 4, "scale": 5.0, "dropout": 0.1, "keys": keys}
    linear_to_lora_layers(model.freeze(), 2, settings, use_dora=kind == "dora")
    trained = tree_flatten(model.trainable_parameters())
    weights = {name: w + mx.random.normal(w.shape, scale=0.02) for name, w in trained}
    model.load_weights(list(weights.items()), strict=False)
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    write_adapter_config(model, folder / "adapters.safetensors")


def export(folder, kind, adapters="run"):
    places = ["--model", folder / "base", "--adapter-path", folder / adapters]
    fuse.main([*map(str, places), "--format", kind, "--save-path", str(folder / kind)])
    return folder / kind


def test_every_architecture_that_is_accepted_is_held_here():
    assert CONFIGS.keys() == ARCHITECTURES.keys()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in CONFIGS),
        ("qwen2", {"kind": "dora"}),
        ("qwen3", {"keys": ["model.embed_tokens", "lm_head", "self_attn.v_proj"]}),
        ("qwen3_moe", {"keys": ["mlp.switch_mlp.down_proj", "mlp.up_proj"]}),
        ("qwen3_moe", {"keys": ["mlp.gate", "mlp.up_proj"]}),
    ],
)
def test_both_exports_give_our_logits(name, settings, tmp_path):
    base = publish(name, tmp_path / "base")
    model = utils.load_model(base)[0]
    before = ours(model)
    tune(model, tmp_path / "run", **settings)
    want, adapters = ours(model), export(tmp_path, "peft")
    assert error(theirs(in_transformers(export(tmp_path, "transformers"))), want, before) < 1e-3
    assert error(theirs(in_peft(base, adapters)), want, before) < 1e-3
    # transformers has a loader of its own for adapters.
    other = in_transformers(base)
    other.load_adapter(str(adapters))
    assert error(theirs(other), want, before) < 1e-3
    again = utils.load_model(base)[0]
    load_adapters(again, str(adapters))
    assert error(ours(again), want, before) < 1e-3


@pytest.mark.parametrize("name", CONFIGS)
def test_a_quantized_base_leaves_as_the_model_that_was_tuned(name, tmp_path):
    base = publish(name, tmp_path / "base")
    model, config = utils.quantize_model(*utils.load_model(base), 32, 4, quant_predicate=bits_for)
    utils.save_model(base, model)
    utils.save_config(config, base / "config.json")
    before = ours(model)
    tune(model, tmp_path / "run")
    got = theirs(in_transformers(export(tmp_path, "transformers")))
    assert error(got, ours(model), before) < 1e-3


def test_longrope_leaves_with_the_factors_that_it_was_tuned_with(tmp_path, monkeypatch):
    factors = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
    longer = {"rope_scaling": factors, "max_position_embeddings": 256}
    monkeypatch.setitem(CONFIGS, "phi3", CONFIGS["phi3"] | longer)
    model = utils.load_model(publish("phi3", tmp_path / "base"))[0]
    before = ours(model)
    tune(model, tmp_path / "run")
    got = theirs(in_transformers(export(tmp_path, "transformers")))
    assert error(got, ours(model), before) < 1e-3
    with pytest.raises(SystemExit):
        export(tmp_path, "peft")


def test_a_scaling_that_mlx_lm_passes_over_is_refused(tmp_path, monkeypatch):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    monkeypatch.setitem(CONFIGS, "qwen3_moe", CONFIGS["qwen3_moe"] | {"rope_scaling": yarn})
    tune(utils.load_model(publish("qwen3_moe", tmp_path / "base"))[0], tmp_path / "run")
    with pytest.raises(SystemExit, match="passes over the yarn scaling"):
        export(tmp_path, "transformers")


def bits_for(path, _):
    return {"group_size": 32, "bits": 8 if path.endswith(".gate") else 4}


def test_the_measure_notices_a_wrong_scale(tmp_path, monkeypatch):
    config = as_peft._config
    monkeypatch.setattr(as_peft, "_config", lambda *args: config(*args) | {"lora_alpha": 19})
    with pytest.raises(AssertionError):
        test_both_exports_give_our_logits("llama", {}, tmp_path)


FUSED_EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
PATTERNS = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\..*_proj": 3}}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in CONFIGS),
        ("llama", {"use_dora": True}),
        ("llama", {"use_rslora": True, **PATTERNS}),
        ("llama", {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [0, 1]}),
        ("qwen2", {"bias": "all", "modules_to_save": ["lm_head", "norm"]}),
        ("qwen3", {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
        ("mixtral", {"target_modules": ["q_proj"], "target_parameters": FUSED_EXPERTS}),
        ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}),
        ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": FUSED_EXPERTS[:1]}),
    ],
)
def test_an_adapter_that_peft_wrote_gives_pefts_logits(name, settings, tmp_path):
    import peft
    import torch

    base, folder = publish(name, tmp_path / "base"), tmp_path / "theirs"
    model = in_transformers(base)
    before = theirs(model)
    config = peft.LoraConfig(
        **{"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | settings
    )
    model = peft.get_peft_model(model, config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.02 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    want = theirs(model)

    loaded = utils.load_model(base)[0]
    load_adapters(loaded, str(folder))
    assert error(ours(loaded), want, before) < 1e-3
    fused = in_transformers(export(tmp_path, "transformers", "theirs"))
    assert error(theirs(fused), want, before) < 1e-3
    if "bias" not in settings and "embed_tokens" not in settings.get("target_modules", ()):
        start = utils.load_model(base)[0].freeze()
        run = {"rank": 8, "scale": 20.0, "dropout": 0.0}
        linear_to_lora_layers(start, -1, run, use_dora="use_dora" in settings)
        with warnings.catch_warnings(action="ignore"):  # Of the layers that peft left out.
            load_start(start, str(folder))
        assert error(ours(start), want, before) < 1e-3
