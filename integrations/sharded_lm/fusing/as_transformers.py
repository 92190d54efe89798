"""`--format transformers`: a whole model, not quantized, as Hugging Face's own are published."""

import json
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm import utils

from sharded_lm.compat.hugging_face import STACK, Architecture, is_tied
from sharded_lm.fusing import layers, shards
from sharded_lm.fusing.job import Job
from sharded_lm.inputs.errors import InputError
from sharded_lm.inputs.peft import architecture_of

_USE_MLX = "use --format mlx"


def checked_architecture(job: Job, model: Any, flag: str) -> Architecture:
    """That of `model`, if transformers would compute with its config what mlx-lm has trained."""
    architecture = architecture_of(model, flag, _USE_MLX)
    config = _text_config(job)
    args = model.get("language_model", model).args
    if getattr(args, "rope_traditional", False):
        raise InputError(f"{flag}: transformers has no rope_traditional; {_USE_MLX}")
    # transformers 5 saves these under a key that most of mlx-lm's models do not read.
    rope = config.get("rope_parameters") or {}
    rope = rope.get("full_attention", rope)
    is_scaled = rope.get("rope_type", "default") != "default"
    scaling = config.get("rope_scaling") or rope
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    ropes = [module.rope for module in model.modules() if "rope" in module]
    if kind != "default" and all(type(one) is nn.RoPE and one.scale == 1 for one in ropes):
        raise InputError(
            f"{flag}: mlx-lm passes over the {kind} scaling of {job.model}, so it has tuned "
            "another model than transformers would run; take that out of its config.json, or "
            f"{_USE_MLX}"
        )
    if job.format == "peft" and scaling.get("short_factor") != scaling.get("long_factor"):
        raise InputError(
            f"{flag}: mlx-lm has tuned {job.model} with its long_factor at every length, and "
            "transformers would put the adapters on its short_factor; use --format transformers"
        )
    if rope.get("rope_theta", args.rope_theta) != args.rope_theta or (
        is_scaled and not args.rope_scaling
    ):
        raise InputError(
            f"{flag}: mlx-lm passes over the rope_parameters of {job.model}, so it has tuned "
            "another model than transformers would run; give them as rope_theta and rope_scaling "
            f"in its config.json and train again, or {_USE_MLX}"
        )
    return architecture


def write(job: Job, draft: Path, flag: str = "--format transformers") -> list[str]:
    """Returns what the user should be told."""
    model = job.load_tuned()[0]
    architecture = checked_architecture(job, model, flag)
    weights = _renamed(layers.dense_weights(model, flag), architecture)
    if packed := [n for n in weights if not mx.issubdtype(weights[n].dtype, mx.floating)]:
        raise InputError(f"{flag}: cannot unpack {packed[0]} into a plain matrix; {_USE_MLX}")
    config = layers.without_quantization(_text_config(job))
    for scaling in filter(None, map(config.get, ("rope_scaling", "rope_parameters"))):
        if "long_factor" in scaling:  # mlx-lm has tuned the model with it at every length.
            scaling["short_factor"] = scaling["long_factor"]
    config["architectures"] = [architecture.causal_lm]
    # Where a config leaves this out, the two libraries assume different things.
    config["tie_word_embeddings"] = is_tied(model)
    # transformers casts every weight to this, which must lose nothing.
    dtypes = {array.dtype for array in weights.values() if array.ndim > 1}
    dtype = dtypes.pop() if len(dtypes) == 1 else mx.float32
    config["dtype"] = config["torch_dtype"] = str(dtype).removeprefix("mlx.core.")
    (draft / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True))
    del model
    shards.save_weights(draft, weights, sum(array.size for array in weights.values()))
    shards.check_loads(draft, job.trust_remote_code)
    return []


def _text_config(job: Job) -> dict[str, Any]:
    """The base's own config, or for Gemma 3 with a vision tower that of its language model."""
    config: dict[str, Any] = json.loads((job.base / "config.json").read_bytes())
    config.pop("_name_or_path", None)
    if config["model_type"] != "gemma3":
        return config
    tokens = {k: config[k] for k in ("bos_token_id", "eos_token_id", "pad_token_id") if k in config}
    # mlx-lm's loader fills in the sizes that Google's configs leave out.
    text: dict[str, Any] = utils.load_model(job.base, lazy=True)[1]["text_config"]
    return text | tokens | {"model_type": "gemma3_text"}


def _renamed(weights: layers.Weights, architecture: Architecture) -> layers.Weights:
    renamed = {}
    for name, array in weights.items():
        path, _, key = name.removeprefix(architecture.wrapper).rpartition(".")
        if f".{STACK}." in path:
            for number in range(len(array)):
                renamed[f"{architecture.expert(path, number)}.{key}"] = array[number]
        else:
            renamed[f"{path}.{key}"] = array
    return renamed
