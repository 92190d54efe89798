"""The shapes of popular models, as their published configs give them, and rows for them."""

import json
import math
import random
from pathlib import Path

from tests.support.tiny_model import write_tokenizer

FOUR_BITS = {"quantization": {"group_size": 64, "bits": 4}}
_SLIDING, _FULL = "sliding_attention", "full_attention"


def _shape(kind, width, inner, blocks, heads, groups, head, vocabulary, tied=False, **more):
    return {
        "model_type": kind,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": blocks,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "head_dim": head,
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "max_position_embeddings": 40960,
        "torch_dtype": "bfloat16",
        **more,
    }


def _multimodal(kind, text):
    return {"model_type": kind, "vocab_size": text["vocab_size"], "text_config": text}


def _experts(count, inner, **more):
    sizes = {"num_experts": count, "num_experts_per_tok": 8, "moe_intermediate_size": inner}
    return sizes | {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True} | more


_DELTA = {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "full_attention_interval": 4}
_DELTA |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4}
_DELTA_EXPERTS = _DELTA | _experts(256, 512, shared_expert_intermediate_size=512)
_GEMMA3 = {"sliding_window": 1024, "sliding_window_pattern": 6, "query_pre_attn_scalar": 168}
_GEMMA4 = {"sliding_window": 1024, "layer_types": [*[_SLIDING] * 5, _FULL] * 10}
_GEMMA4 |= {"global_head_dim": 512, "num_global_key_value_heads": 4, "attention_k_eq_v": True}
_GEMMA4 |= {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
_GEMMA4 |= {"use_double_wide_mlp": False}
_GEMMA4_E4B = {"sliding_window": 512, "layer_types": [*[_SLIDING] * 5, _FULL] * 7}
_GEMMA4_E4B |= {"global_head_dim": 512, "num_kv_shared_layers": 18}
_GEMMA4_E4B |= {"hidden_size_per_layer_input": 256, "use_double_wide_mlp": False}
_OSS = {"num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128}
_OSS |= {"layer_types": [_SLIDING, _FULL] * 12}
MODELS = {
    "Qwen3-0.6B": _shape("qwen3", 1024, 3072, 28, 16, 8, 128, 151936, tied=True),
    "Qwen3-4B": _shape("qwen3", 2560, 9728, 36, 32, 8, 128, 151936, tied=True),
    "Qwen3-8B": _shape("qwen3", 4096, 12288, 36, 32, 8, 128, 151936),
    "Qwen3-32B": _shape("qwen3", 5120, 25600, 64, 64, 8, 128, 151936),
    "Qwen3-30B-A3B": _shape("qwen3_moe", 2048, 6144, 48, 32, 4, 128, 151936, **_experts(128, 768)),
    "Qwen3.5-4B": _multimodal(
        "qwen3_5", _shape("qwen3_5_text", 2560, 9216, 32, 16, 4, 256, 248320, True, **_DELTA)
    ),
    "Qwen3.5-35B-A3B": _multimodal(
        "qwen3_5_moe",
        _shape("qwen3_5_moe_text", 2048, 512, 40, 16, 2, 256, 248320, **_DELTA_EXPERTS),
    ),
    "Gemma-3-27B": _multimodal(
        "gemma3", _shape("gemma3_text", 5376, 21504, 62, 32, 16, 128, 262208, True, **_GEMMA3)
    ),
    "Gemma-4-31B": _multimodal(
        "gemma4", _shape("gemma4_text", 5376, 21504, 60, 32, 16, 256, 262144, True, **_GEMMA4)
    ),
    "Gemma-4-E4B": _multimodal(
        "gemma4", _shape("gemma4_text", 2560, 10240, 42, 8, 2, 256, 262144, True, **_GEMMA4_E4B)
    ),
    "gpt-oss-20b": _shape("gpt_oss", 2880, 2880, 24, 64, 8, 64, 201088, **_OSS),
    "Llama-70B": _shape("llama", 8192, 28672, 80, 64, 8, 128, 128256),
}

# The median length of a row, the spread of its logarithm, the share that is before the last reply,
# and the tokens that all rows start with. The first two follow Alpaca's and a KTO mix's.
ROWS = {
    "instructions": (162, 0.73, 0.24, 0),
    "chats": (530, 0.83, 0.56, 0),
    "tools": (1000, 0.02, 0.97, 950),
}


def write_config(folder, config):
    """With a tokenizer in which each of `~^|{}` is a token, and no weights."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return Path(folder)


def lengths_of(kind, count, least=16, most=2000):
    median, spread, *_ = ROWS[kind]
    draws = random.Random(0)
    drawn = (median * math.exp(draws.gauss(0, spread)) for _ in range(count))
    return [min(most, max(least, round(length))) for length in drawn]


def write_rows(folder, lengths, prompt_share=0.5, shared=0, letters="~^|{}"):
    """Prompts and completions of about these lengths, if each of the `letters` is a token."""
    draws = random.Random(0)

    def text(count):
        return "".join(draws.choices(letters, k=max(1, count)))

    start, rows = text(shared), []
    for length in lengths:
        prompt = round(length * prompt_share)
        row = {"prompt": start + text(prompt - shared), "completion": text(length - prompt - 12)}
        rows.append(json.dumps(row) + "\n")
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "train.jsonl").write_text("".join(rows))
    return Path(folder)
