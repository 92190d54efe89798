"""Tiny configs of mlx-lm's architectures, keyed by module name in ``mlx_lm.models``.

Each config is ``BASE`` plus the architecture's overrides; ``from_dict`` drops the keys that an
architecture does not know. Hybrids get one layer of every kind, and windows are short enough for
a 40-token sequence to cross them. Token ids below ``VOCAB_SIZE`` are valid for every model.
"""

import copy
import importlib

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

VOCAB_SIZE = 64

_WIDTH, _FFN, _EXPERT_FFN = 32, 48, 24
_LAYERS, _HEADS, _KV_HEADS, _HEAD_DIM = 2, 4, 2, 8
_EXPERTS, _TOP_K = 4, 2
_WINDOW, _CONTEXT = 16, 1024
_FULL, _SLIDING = "full_attention", "sliding_attention"


def _same(value, names: str) -> dict:
    """One value under each of the names that architectures give it."""
    return dict.fromkeys(names.split(), value)


BASE = {
    **_same(VOCAB_SIZE, "vocab_size num_vocab vocab_size_per_layer_input"),
    **_same(_WIDTH, "hidden_size hidden_dim d_model model_dim n_embd block_dim"),
    **_same(_FFN, "intermediate_size intermediate_size_mlp dense_intermediate_size n_inner"),
    **_same(_FFN, "ffn_hidden_size ff_intermediate_size block_ff_dim"),
    **_same(_LAYERS, "num_hidden_layers num_layers n_layer n_layers num_transformer_layers"),
    **_same(_HEADS, "num_attention_heads num_heads n_head n_heads"),
    **_same(_KV_HEADS, "num_key_value_heads num_kv_heads n_kv_heads num_attention_groups"),
    **_same(_HEAD_DIM, "head_dim kv_channels hidden_size_per_head query_pre_attn_scalar"),
    **_same(_CONTEXT, "max_position_embeddings n_positions n_ctx block_size model_max_length"),
    **_same(_WINDOW, "sliding_window sliding_window_size attention_window_size"),
    **_same(1e-5, "rms_norm_eps norm_eps layer_norm_eps layer_norm_epsilon layernorm_epsilon"),
    **_same(1e4, "rope_theta rope_local_base_freq"),
    **_same(False, "attention_bias mlp_bias use_bias"),
    "use_qk_norm": True,
    # Mixtures of experts: one dense layer, then routed and shared experts.
    **_same(_EXPERTS, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **_same(_TOP_K, "num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k"),
    **_same(_EXPERT_FFN, "moe_intermediate_size expert_ffn_hidden_size shared_intermediate_size"),
    **_same(_EXPERT_FFN, "shared_expert_intermediate_size moe_shared_expert_intermediate_size"),
    **_same(1, "n_shared_experts num_shared_experts first_k_dense_replace num_dense_layers"),
    **_same(1, "n_group topk_group decoder_sparse_step"),
    "mlp_only_layers": [0],
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    # Latent attention.
    **_same(16, "q_lora_rank kv_lora_rank"),
    **_same(_HEAD_DIM, "qk_nope_head_dim qk_rope_head_dim v_head_dim"),
}

_TIED = dict(tie_word_embeddings=True)
_UNTIED = dict(tie_word_embeddings=False)
_MHA = dict(num_key_value_heads=_HEADS)
_HALF_ROPE = dict(partial_rotary_factor=0.5)
_WINDOWED = dict(layer_types=[_SLIDING, _FULL])
_ROPE = dict(rope_type="default", rope_theta=1e4)
_ROPE_BY_LAYER = dict(rope_parameters={_SLIDING: _ROPE, _FULL: _ROPE})
_SCALED_ROPE = dict(
    rope_parameters=dict(_ROPE, llama_4_scaling_beta=0.1, original_max_position_embeddings=_WINDOW)
)
_SIGMOID_ROUTER = dict(topk_method="noaux_tc", scoring_func="sigmoid")
_INDEXER = dict(index_head_dim=16, index_n_heads=2, index_topk=_WINDOW)
_BAILING_HYBRID = dict(layer_group_size=2, group_norm_size=1)
_GRANITE = _same(
    1.5, "logits_scaling attention_multiplier embedding_multiplier residual_multiplier"
)
_GEMMA3 = dict(sliding_window_pattern=2)
_GEMMA_PER_LAYER = dict(
    num_hidden_layers=4,
    layer_types=[_SLIDING, _FULL] * 2,
    num_kv_shared_layers=2,
    hidden_size_per_layer_input=8,
)
_GEMMA4 = dict(_GEMMA_PER_LAYER, global_head_dim=16)
_KDA = dict(
    linear_attn_config=dict(kda_layers=[1], num_heads=2, head_dim=16, short_conv_kernel_size=3)
)
_DELTA_NET = dict(
    _HALF_ROPE,
    full_attention_interval=2,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=8,
    linear_value_head_dim=8,
    linear_conv_kernel_dim=3,
)
_LFM2 = dict(
    layer_types=["conv", _FULL],
    conv_bias=True,
    conv_L_cache=3,
    block_multiple_of=8,
    block_ffn_dim_multiplier=1.0,
    block_auto_adjust_ff_dim=False,
)
_LONGCAT = dict(
    attention_method="MLA",
    zero_expert_type="identity",
    zero_expert_num=1,
    mla_scale_q_lora=True,
    mla_scale_kv_lora=True,
)
_MINICPM = dict(dim_model_base=16, scale_depth=1.0, scale_emb=2.0)
_SSM = dict(state_size=8, conv_kernel=3, use_conv_bias=True, time_step_rank=4)
_MAMBA = dict(
    mamba_d_conv=3,
    mamba_d_state=8,
    mamba_d_head=8,
    mamba_n_heads=4,
    mamba_n_groups=1,
    mamba_conv_bias=True,
    mamba_proj_bias=False,
)


def _wrapped(model_type: str, **overrides) -> dict:
    """The overrides of a multimodal wrapper, whose language model has a config of its own."""
    return dict(text_config={**BASE, "model_type": model_type, **overrides})


_OVERRIDES = {
    "Klear": {},
    "afm7": dict(num_layers=3, num_kv_reuse_layers=1),
    "afmoe": _WINDOWED,
    "apertus": dict(_UNTIED, post_norm=False, qk_norm=True),
    "baichuan_m1": dict(_UNTIED, sliding_window_layers=[0], conv_window=2),
    "bailing_hybrid": _BAILING_HYBRID,
    "bailing_moe": dict(moe_router_enable_expert_bias=True),
    "bailing_moe_linear": _BAILING_HYBRID,
    "bailing_moe_v3": _BAILING_HYBRID,
    "bitnet": {},
    "cohere": {},
    "cohere2": dict(sliding_window_pattern=2),
    "dbrx": dict(
        attn_config=dict(kv_n_heads=_KV_HEADS, clip_qkv=8.0, rope_theta=1e4),
        ffn_config=dict(ffn_hidden_size=_EXPERT_FFN, moe_num_experts=_EXPERTS, moe_top_k=_TOP_K),
    ),
    "deepseek": {},
    "deepseek_v2": dict(rope_scaling=dict(type="yarn", factor=2.0)),
    "deepseek_v3": {},
    "deepseek_v32": _INDEXER,
    "deepseek_v41": dict(
        _INDEXER,
        num_hidden_layers=3,
        head_dim=16,
        o_groups=2,
        o_lora_rank=8,
        compress_ratios=(0, 2, 2),
        kv_source_layer_ids=(1,),
        index_source_layer_ids=(1,),
        hc_mult=2,
        hc_sinkhorn_iters=2,
    ),
    "dots1": {},
    "ernie4_5": _TIED,
    "ernie4_5_moe": dict(_TIED, moe_layer_start_index=1, moe_num_shared_experts=1),
    "exaone": {},
    "exaone4": dict(_TIED, rope_scaling=None, sliding_window_pattern="LG"),
    "exaone_moe": dict(_WINDOWED, is_moe_layer=[False, True]),
    "falcon_h1": dict(_MAMBA, mamba_d_ssm=_WIDTH),
    "gear": dict(num_hidden_layers=3, layer_types=["conv_mixer", _SLIDING, _FULL]),
    "gemma": {},
    "gemma2": {},
    "gemma3": _wrapped("gemma3_text", **_GEMMA3),
    "gemma3_text": _GEMMA3,
    "gemma3n": _wrapped(
        "gemma3n_text",
        **_GEMMA_PER_LAYER,
        final_logit_softcapping=30.0,
        activation_sparsity_pattern=[0.5, 0.0, 0.0, 0.0],
        altup_num_inputs=2,
        altup_coef_clip=10.0,
        altup_correct_scale=True,
        altup_active_idx=0,
        laurel_rank=4,
    ),
    "gemma4": _wrapped("gemma4_text", **_GEMMA4),
    "gemma4_text": dict(_GEMMA4, enable_moe_block=True, top_k_experts=_TOP_K),
    "glm": {},
    "glm4": _HALF_ROPE,
    "glm4_moe": dict(_HALF_ROPE, **_UNTIED, rope_scaling=None),
    "glm4_moe_lite": {},
    "glm_moe_dsa": dict(_INDEXER, **_SIGMOID_ROUTER, moe_layer_freq=1, rope_parameters=_ROPE),
    "gpt2": _MHA,
    "gpt_bigcode": dict(num_key_value_heads=None),
    "gpt_neox": dict(_MHA, rotary_emb_base=10000, rotary_pct=0.5),
    "gpt_oss": _WINDOWED,
    "gptj": dict(rotary_dim=4),
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "granitemoehybrid": dict(_GRANITE, **_MAMBA, layer_types=["mamba", "attention"]),
    "helium": _UNTIED,
    "hunyuan": dict(
        rope_scaling=dict(type="dynamic", alpha=2.0, factor=1.0),
        num_shared_expert=1,
        use_mixed_mlp_moe=True,
        use_cla=True,
        cla_share_factor=2,
    ),
    "hunyuan_v1_dense": {},
    "internlm2": {},
    "internlm3": {},
    "iquestloopcoder": dict(loop_window_size=_WINDOW),
    "jamba": dict(
        _MAMBA,
        mamba_expand=2,
        attn_layer_offset=1,
        attn_layer_period=2,
        expert_layer_offset=1,
        expert_layer_period=2,
    ),
    "kimi_k25": _wrapped("deepseek_v3"),
    "kimi_k3": _wrapped("kimi_k3", **_KDA, attn_res_block_size=1, routed_expert_hidden_size=16),
    "kimi_linear": dict(_KDA, **_UNTIED),
    "kimi_vl": _wrapped("deepseek_v3"),
    "laguna": _WINDOWED,
    "lfm2": _LFM2,
    "lfm2-vl": _wrapped("lfm2", **_LFM2),
    "lfm2_moe": dict(_LFM2, use_expert_bias=True),
    # The MLP width, 8/3 of n_embd, is rounded to a multiple of 256.
    "lille-130m": dict(n_embd=64),
    "llama": {},
    "llama4": _wrapped(
        "llama4_text",
        num_hidden_layers=4,
        num_experts_per_tok=1,
        attention_chunk_size=_WINDOW,
        interleave_moe_layer_step=2,
        rope_scaling=None,
    ),
    "llama4_text": dict(_TIED, no_rope_layers=[1, 0]),
    "longcat_flash": _LONGCAT,
    "longcat_flash_ngram": dict(
        _LONGCAT, ngram_vocab_size_ratio=2, emb_neighbor_num=3, emb_split_num=2
    ),
    "mamba": _SSM,
    "mamba2": dict(
        _SSM, **_TIED, intermediate_size=_WIDTH, n_groups=1, time_step_limit=(0.001, 100.0)
    ),
    "mellum": dict(_WINDOWED, **_ROPE_BY_LAYER, **_UNTIED),
    "mimo": {},
    "mimo_v2_flash": dict(
        **_SIGMOID_ROUTER,
        **_HALF_ROPE,
        hybrid_layer_pattern=[0, 1],
        moe_layer_freq=[0, 1],
        add_swa_attention_sink_bias=True,
        add_full_attention_sink_bias=False,
        swa_rope_theta=1e4,
        swa_num_attention_heads=_HEADS,
        swa_num_key_value_heads=_KV_HEADS,
        swa_head_dim=_HEAD_DIM,
        swa_v_head_dim=_HEAD_DIM,
    ),
    "minicpm": _MINICPM,
    "minicpm3": dict(
        _MINICPM, **_MHA, rope_scaling=dict(original_max_position_embeddings=_CONTEXT)
    ),
    "minimax": dict(rotary_dim=4),
    "minimax_m3_vl": _wrapped(
        "minimax_m3",
        moe_layer_freq=[0, 1],
        sparse_attention_freq=[0, 1],
        index_n_heads=_KV_HEADS,
        index_head_dim=_HEAD_DIM,
        index_block_size=8,
        index_topk_blocks=2,
    ),
    "ministral3": dict(_SCALED_ROPE, **_WINDOWED),
    "mistral3": _wrapped("mistral"),
    "mistral4": dict(_SCALED_ROPE, **_UNTIED),
    "mixtral": {},
    "muse_glimmer": _WINDOWED,
    "muse_spark": _wrapped(
        "muse_spark_text",
        **_WINDOWED,
        post_norm_eps=1e-5,
        rope_parameters=_ROPE,
        layer_rope_theta=[1e4, 0],
        final_logit_softcapping=30.0,
        output_multiplier=1.0,
        moe_hidden_size=16,
        num_shared_experts=0,
    ),
    "nanbeige": dict(num_loops=2),
    "nanochat": {},
    "nemotron": dict(hidden_act="relu2"),
    "nemotron-nas": dict(
        num_hidden_layers=3,
        block_configs=[
            dict(attention=dict(n_heads_in_group=2), ffn=dict(no_op=True)),
            dict(attention=dict(no_op=True), ffn=dict(ffn_mult=1.0)),
            dict(attention=dict(replace_with_linear=True), ffn=dict(replace_with_linear=True)),
        ],
    ),
    "nemotron_h": dict(
        **_SSM,
        hybrid_override_pattern=list("M*-E"),
        mamba_num_heads=4,
        mamba_head_dim=8,
        mamba_proj_bias=False,
        ssm_state_size=8,
        n_groups=1,
    ),
    "olmo": dict(mlp_hidden_size=_FFN, embedding_size=VOCAB_SIZE),
    "olmo2": {},
    "olmo3": _WINDOWED,
    "olmo_hybrid": dict(
        _DELTA_NET, **_UNTIED, layer_types=["linear_attention", _FULL], linear_allow_neg_eigval=True
    ),
    "olmoe": {},
    "openelm": dict(
        ffn_dim_divisor=8, num_query_heads=[2, 4], num_kv_heads=[1, 2], ffn_multipliers=[1.0, 2.0]
    ),
    "phi": _HALF_ROPE,
    "phi3": {},
    # The forward pass writes to fixed token ids up to 100351, unchecked: a smaller vocabulary
    # crashes the process.
    "phi3small": dict(
        vocab_size=100352,
        hidden_size=8,
        num_attention_heads=2,
        num_key_value_heads=1,
        dense_attention_every_n_layers=2,
        gegelu_limit=20.0,
    ),
    # At the default threshold one expert takes all the weight and the router has no gradient.
    "phimoe": dict(router_jitter_noise=0.5),
    "phixtral": dict(rotary_dim=4),
    "pixtral": _wrapped("mistral"),
    "plamo": dict(n_shared_head=2),
    "plamo2": dict(_MAMBA, mamba_num_heads=4),
    "plamo3": dict(sliding_window_pattern=2),
    # The packed 2-bit layers need an input width that is a multiple of 128. They start frozen
    # and must stay so: MLX has no gradient for quantized weights.
    "prism_hadamard_qwen35": dict(
        _wrapped("qwen3_5_text", **_DELTA_NET, num_experts=0, intermediate_size=128),
        tensor_namespace="mlx-vlm-qwen3_5",
        quantization=dict(bits=2, group_size=128, mode="affine"),
        modules=[
            dict(path=f"model.layers.{i}.mlp.down_proj", embedding=False, dtype="float16", block=0)
            for i in range(_LAYERS)
        ],
    ),
    "qwen": _MHA,
    "qwen2": {},
    "qwen2_moe": {},
    "qwen2_vl": _wrapped("qwen2"),
    "qwen3": _TIED,
    "qwen3_5": _wrapped("qwen3_5_text", **_DELTA_NET, num_experts=0),
    "qwen3_5_moe": _wrapped("qwen3_5_moe_text", **_DELTA_NET),
    "qwen3_moe": _UNTIED,
    "qwen3_next": _DELTA_NET,
    "qwen3_vl": _wrapped("qwen3", **_TIED),
    "qwen3_vl_moe": _wrapped("qwen3_moe", **_UNTIED),
    "recurrent_gemma": dict(
        num_key_value_heads=1,
        conv1d_width=3,
        logits_soft_cap=30.0,
        block_types=["recurrent", "attention"],
    ),
    "rwkv7": _same(4, "a_low_rank_dim v_low_rank_dim gate_low_rank_dim decay_low_rank_dim"),
    "seed_oss": {},
    "smollm3": dict(no_rope_layer_interval=2),
    "solar_open": dict(_HALF_ROPE, **_UNTIED),
    "spark2_5": dict(_WINDOWED, **_ROPE_BY_LAYER),
    "stablelm": dict(_HALF_ROPE, use_qkv_bias=True, qk_layernorm=True),
    "starcoder2": {},
    "step3p5": dict(_WINDOWED, share_expert_dim=_EXPERT_FFN),
    "talkie": {},
    "telechat3": {},
    "youtu_llm": _MHA,
}

CONFIGS: dict[str, dict] = {
    name: {**BASE, "model_type": name, **overrides} for name, overrides in _OVERRIDES.items()
}

# Architectures that stock mlx-lm trains fully but not with default LoRA keys, with the reason.
NO_LORA: dict[str, str] = {
    "gemma3n": "AltUp reads the weight of its coefficient layers, and LoRALinear has no weight",
    "kimi_k3": "attention residuals read their projection's weight, and LoRALinear has no weight",
}

# Architectures that stock mlx-lm cannot train on the CPU, with the reason. They keep their
# entry in CONFIGS, so that a test can confirm the failure.
UNTRAINABLE: dict[str, str] = {
    "bitnet": "BitLinear is a Metal kernel: '[metal_kernel] No Metal back-end'",
    "dbrx": "routes through NumPy, which the trainer's compiled step forbids; trains uncompiled",
    "deepseek_v41": "the router lacks a stop_gradient: "
    "'[gather_axis] Cannot calculate VJP with respect to indices'",
    "muse_spark": "attention calls a Metal kernel: '[metal_kernel] No Metal back-end'",
    "olmo": "importing it raises SystemExit unless the optional ai2-olmo package is installed",
    "recurrent_gemma": "Model skips Module.__init__: 'Model' object has no attribute '_no_grad'",
}


def build(name: str, seed: int = 0, **changes) -> nn.Module:
    """An evaluated fp32 model whose weights depend only on ``name`` and ``seed``.

    Reseeds MLX's global generator, which the layers' initialisers draw from.
    """
    architecture = importlib.import_module(f"mlx_lm.models.{name}")
    mx.random.seed(seed)
    # Some architectures write into their config.
    args = architecture.ModelArgs.from_dict(copy.deepcopy(CONFIGS[name]) | changes)
    model = architecture.Model(args)
    model.update(tree_map(_perturb, model.parameters()))
    mx.eval(model.state)
    return model


def _perturb(weight: mx.array) -> mx.array:
    """Add noise: many layers start as zeros or constants, which cut off gradients."""
    if not mx.issubdtype(weight.dtype, mx.floating):
        return weight
    return weight.astype(mx.float32) + mx.random.normal(weight.shape, scale=0.02)
