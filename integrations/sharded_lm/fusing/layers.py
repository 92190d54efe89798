"""The weights of a tuned model with no adapters, each layer in as many bits as its tune needs."""

import enum
from collections import Counter
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
from mlx.nn import Module
from mlx.utils import tree_flatten

from sharded_lm.compat.adapters import adapters_of, base_key, before_and_after
from sharded_lm.compat.quantized import PACKING, PLAINLY_QUANTIZED, dense_weight
from sharded_lm.compat.rounding import rounded
from sharded_lm.inputs.errors import InputError
from sharded_lm.inputs.trainable import is_quantized
from sharded_optim.integration import finish_loads

# The error that quantizing may add to a layer, as a share of the adapter's change to it.
_HARMLESS_ERROR = 0.05
Weights = dict[str, mx.array]


class Form(enum.Enum):
    """How an adapted layer of a quantized base is stored.

    Four bits would keep only a tune that is larger than the weights themselves.
    """

    UNCHANGED = enum.auto()
    EIGHT_BITS = enum.auto()
    DENSE = enum.auto()


def eight_bits(layer: Any) -> dict[str, Any]:
    """The arguments of `mx.quantize` for that form. Its groups cannot be as small as NVFP4's."""
    return {"group_size": max(layer.group_size, 32), "bits": 8, "mode": "affine"}


def dtype_of(model: Module) -> mx.Dtype:
    """That of most of its numbers, leaving out the adapters'."""
    counts = Counter[mx.Dtype]()
    for name, array in _by_name(model).items():
        if mx.issubdtype(array.dtype, mx.floating) and "lora_" not in name and name[-2:] != ".m":
            counts[array.dtype] += array.size
    return counts.most_common(1)[0][0]


def _layer_dtype(layer: Any, models: mx.Dtype) -> mx.Dtype:
    """That of its weights, or of its scales, or if both are packed the model's."""
    own: mx.Dtype = (layer.scales if is_quantized(layer) else layer.weight).dtype
    return own if mx.issubdtype(own, mx.floating) else models


def forms_needed(model: Module) -> dict[str, Form]:
    """For each adapter on a quantized layer. The lazy `model` is emptied as it is read."""
    forms, dtype = {}, dtype_of(model)
    for path, adapter in adapters_of(model).items():
        if is_quantized(adapter[base_key(adapter)]):
            figures = _change_and_error(adapter, dtype)
            adapter.apply(lambda _: mx.array([]))
            finish_loads([figures])
            change, error = float(figures[0]), float(figures[1])
            if change == 0:
                forms[path] = Form.UNCHANGED
            else:
                forms[path] = Form.EIGHT_BITS if error <= _HARMLESS_ERROR * change else Form.DENSE
    return forms


def _change_and_error(adapter: Any, dtype: mx.Dtype) -> mx.array:
    """The norms of the adapter's change to its matrix, and of the error of 8 bits."""
    before, after = before_and_after(adapter)
    base = adapter[base_key(adapter)]
    settings, error = eight_bits(base), mx.array(mx.inf)
    if after.shape[-1] % settings["group_size"] == 0:
        weight, scales, biases = mx.quantize(after.astype(_layer_dtype(base, dtype)), **settings)
        error = mx.linalg.norm(mx.dequantize(weight, scales, biases, **settings) - after)
    return mx.stack([mx.linalg.norm(after - before), error])


def fused_weights(model: Module, forms: Mapping[str, Form]) -> Weights:
    """Lazily. Adapted layers that are not in `forms` are dense."""
    weights, dtype = _by_name(model), dtype_of(model)
    for path, adapter in adapters_of(model).items():
        for name in _by_name(adapter):
            del weights[f"{path}.{name}"]
        fused = _fused_layer(adapter, forms.get(path, Form.DENSE), dtype)
        weights |= {f"{path}.{key}": array for key, array in fused.items()}
    return weights


def _fused_layer(adapter: Any, form: Form, dtype: mx.Dtype) -> Weights:
    base = adapter[base_key(adapter)]
    arrays, dtype = _by_name(base), _layer_dtype(base, dtype)
    if form is Form.UNCHANGED:
        return arrays
    arrays = {key: array for key, array in arrays.items() if key not in PACKING}
    before, after = before_and_after(adapter)
    if form is Form.EIGHT_BITS:
        weight, scales, biases = mx.quantize(after.astype(dtype), **eight_bits(base))
        return arrays | {"weight": weight, "scales": scales, "biases": biases}
    return arrays | {"weight": rounded(after, before, dtype)}


def dense_weights(model: Module, flag: str) -> Weights:
    """Lazily, with no layer quantized."""
    weights, dtype = fused_weights(model, {}), dtype_of(model)
    for path, layer in model.named_modules():
        if not is_quantized(layer) or f"{path}.scales" not in weights:
            continue
        if not isinstance(layer, PLAINLY_QUANTIZED):
            raise InputError(
                f"{flag}: {path} is a {type(layer).__name__}, for which no plain matrix can "
                "stand; leave this flag out"
            )
        for key in PACKING:
            weights.pop(f"{path}.{key}", None)
        weights[f"{path}.weight"] = dense_weight(layer, _layer_dtype(layer, dtype))
    return weights


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    kept = {k: v for k, v in config.items() if k not in ("quantization", "quantization_config")}
    if isinstance(kept.get("text_config"), dict):
        kept["text_config"] = without_quantization(kept["text_config"])
    return kept


def _by_name(module: Module) -> Weights:
    return dict(tree_flatten(module.parameters()))
