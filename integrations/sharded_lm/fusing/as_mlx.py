"""`--format mlx`: a whole model for mlx-lm, quantized wherever the base is and the tune allows."""

from pathlib import Path
from typing import Any

from mlx.nn import Module
from mlx.utils import tree_flatten
from mlx_lm import utils

from sharded_lm.compat.adapters import adapters_of, base_key
from sharded_lm.fusing import layers, shards
from sharded_lm.fusing.job import Job
from sharded_lm.fusing.layers import Form
from sharded_optim.integration import size_text


def write(job: Job, draft: Path) -> list[str]:
    """Returns what the user should be told."""
    base_bytes, parameters = _figures(job.load_base()[0])
    forms = {} if job.dequantize else layers.forms_needed(job.load_tuned()[0])
    model, config = job.load_tuned()
    if job.dequantize:
        weights = layers.dense_weights(model, "--dequantize")
        config = layers.without_quantization(config)
    else:
        weights = layers.fused_weights(model, forms)
        if forms:
            config["quantization"] = config["quantization"] | _settings(model, forms)
    has_tower = "vision_tower" in getattr(model, "model", {})
    utils.save_config(config, draft / "config.json", keep_vision_config=has_tower)
    dtype = str(layers.dtype_of(model)).removeprefix("mlx.core.")
    del model
    fused_bytes = sum(array.nbytes for array in weights.values())
    shards.save_weights(draft, weights, parameters)
    shards.check_loads(draft, job.trust_remote_code)
    if not forms or fused_bytes <= base_bytes:
        return []
    counts = {"in 8 bits": Form.EIGHT_BITS, f"in {dtype}": Form.DENSE}
    kept = [f"{n} {how}" for how, form in counts.items() if (n := [*forms.values()].count(form))]
    return [
        f"The base's format would round the tune away, so the adapted layers keep more bits: "
        f"{' and '.join(kept)}. The weights take {size_text(fused_bytes)}, and the base's "
        f"{size_text(base_bytes)}. To stay that small, use the base with --adapter-path."
    ]


def _figures(model: Module) -> tuple[int, int]:
    """Its bytes, and its number of parameters."""
    arrays = dict(tree_flatten(model.parameters())).values()
    return sum(array.nbytes for array in arrays), utils.get_total_parameters(model)


def _settings(model: Module, forms: dict[str, Form]) -> dict[str, Any]:
    """The config's entries for the layers whose format is no longer the base's."""
    settings: dict[str, Any] = {}
    for path, adapter in adapters_of(model).items():
        if forms.get(path) is Form.EIGHT_BITS:
            settings[path] = layers.eight_bits(adapter[base_key(adapter)])
        elif forms.get(path) is Form.DENSE:
            settings[path] = False
    return settings
