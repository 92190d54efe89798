"""The matrices that mlx-lm's quantized layers stand for.

Its own `dequantize_model` passes over latent attention, and drops the scale of NVFP4 experts.
"""

from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.models import mla, switch_layers

# Other quantized layers do more than multiply by their matrix, such as rotate their input.
PLAINLY_QUANTIZED = (
    nn.QuantizedLinear,
    nn.QuantizedEmbedding,
    mla.QuantizedMultiLinear,
    switch_layers.QuantizedSwitchLinear,
)
PACKING = ("scales", "biases", "global_scale")
# A global scale is an expert's largest weight, stored as the largest FP8 scale times the largest
# FP4 value.
_NVFP4_LARGEST = 448 * 6


def dense_weight(layer: Any, dtype: mx.Dtype) -> mx.array:
    """The matrix of a layer that is plainly quantized, or not quantized."""
    weight: mx.array = layer.weight
    if not isinstance(layer, PLAINLY_QUANTIZED):
        return weight.astype(dtype)
    form = layer.group_size, layer.bits, layer.mode
    if layer.biases is not None:
        return mx.dequantize(weight, layer.scales.astype(dtype), layer.biases.astype(dtype), *form)
    if layer.get("global_scale") is None:
        return mx.dequantize(weight, layer.scales, None, *form, dtype=dtype)
    weight = mx.dequantize(weight, layer.scales, None, *form, dtype=mx.float32)
    factors: mx.array = layer.global_scale[:, None, None] / _NVFP4_LARGEST
    return (weight * factors).astype(dtype)
