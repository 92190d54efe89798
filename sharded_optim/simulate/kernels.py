"""What an operation allocates besides its outputs, and which input it may write over."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import mlx.core as mx

from ..compat.graph import Operation, Value
from .strides import Strides, in_order

# These read a matrix or its transpose, and copy any other layout first.
_PRODUCTS = {"Matmul", "AddMM", "GatherMM", "SegmentedMM"}
RESHAPES = {"Reshape", "Flatten", "Unflatten", "Squeeze", "ExpandDims"}
# Everything else may write over an input of its output's size that nothing else needs.
_NEVER_IN_PLACE = {
    *_PRODUCTS,
    *RESHAPES,
    *("Concatenate", "Contiguous", "Convolution", "Gather", "GatherAxis", "GatherQMM", "Pad"),
    *("QuantizedMatmul", "ArgSort", "ArgPartition", "Sum", "Max", "Min"),
}
# Metal's gradient of RMSNorm sums the weight's in this many partial rows, if they are narrow.
_NORM_ROWS, _NORM_WIDEST = 512, 4096
_ATTENTION_BLOCK = 1024


@dataclass
class Kernel:
    """How one operation that is not a view runs."""

    # Freed with the operation's inputs.
    scratch: list[Value] = field(default_factory=list)
    dispatches: int = 1
    # The inputs that the first output may take over, if nothing else needs them.
    reusable: Sequence[Value] = ()
    # Of the first output, if its elements are not stored row by row.
    strides: Strides | None = None


def kernel_of(operation: Operation, strides: Sequence[Strides]) -> Kernel:
    """`strides` are those of the operation's inputs."""
    name, inputs = operation.name, operation.inputs
    if name == "Concatenate":
        return Kernel(dispatches=len(inputs) * operation.copies)
    if name in _PRODUCTS:
        return _copying([v for v, s in zip(inputs[:2], strides) if not _is_matrix(v, s)])
    if name == "ScaledDotProductAttention":
        return _attention(operation)
    if name == "ScaledDotProductAttentionVJP":
        return _attention_gradient(operation, _out_of_order(inputs, strides))
    if name in ("RMSNormVJP", "LayerNormVJP"):
        return _norm_gradient(operation)
    if name == "QuantizedMatmul" and operation.stream.on_gpu:
        return _copying(_out_of_order(inputs, strides))
    if name in _NEVER_IN_PLACE or len(operation.outputs) > 1:
        return Kernel()
    return Kernel(reusable=inputs)


def _copying(copies: list[Value]) -> Kernel:
    return Kernel(copies, dispatches=1 + len(copies))


def _out_of_order(inputs: Sequence[Value], strides: Sequence[Strides]) -> list[Value]:
    return [value for value, own in zip(inputs, strides) if not in_order(value.shape, own)]


def _is_matrix(value: Value, strides: Strides) -> bool:
    rows, columns = value.shape[-2:]
    return min(rows, columns) <= 1 or strides[-2:] in ((columns, 1), (1, rows))


def _attention(operation: Operation) -> Kernel:
    """The result is stored with its heads innermost, ready for the next projection."""
    _, heads, tokens, width = operation.outputs[0].shape
    return Kernel(strides=(tokens * heads * width, width, heads * width, 1))


def _attention_gradient(operation: Operation, copies: list[Value]) -> Kernel:
    """Metal takes blocks of queries and keys in turn, in buffers that the graph does not show."""
    queries, keys, values = operation.inputs[:3]
    rows, heads, tokens, width = queries.shape
    _, groups, key_tokens, _ = keys.shape
    heads, groups = rows * heads, rows * groups
    item = queries.itemsize
    block = int(mx.config.get("MLX_SDPA_VJP_BLOCK", _ATTENTION_BLOCK))
    query_block, key_block = min(block, tokens), min(block, key_tokens)

    # One block's scores, their softmax and its gradient.
    scratch = [Value((heads, query_block, key_block), size) for size in (4, item, item)]
    # That block's part of each gradient.
    scratch.append(Value((heads, query_block, width), item))
    scratch.append(Value((heads, key_block, width), item))
    scratch.append(Value((heads, key_block, values.shape[-1]), item))
    if item != 4:
        scratch.append(Value((heads, query_block, width), 4))
        scratch.append(Value((groups, key_block, width), 4))
    # The sums over all blocks, in float32.
    scratch.append(Value((heads, tokens), 4))
    scratch += [Value(whole.shape, 4) for whole in (queries, keys, values)]

    blocks = math.ceil(tokens / query_block) * math.ceil(key_tokens / key_block)
    return Kernel([*copies, *scratch], dispatches=5 + len(copies) + 10 * blocks)


def _norm_gradient(operation: Operation) -> Kernel:
    given, weight, cotangent = operation.inputs[0], operation.inputs[1], operation.inputs[-1]
    kernel = Kernel(reusable=[given, cotangent])
    if weight.shape:
        rows, width = math.prod(given.shape[:-1]), given.shape[-1]
        if operation.name == "RMSNormVJP" and width <= _NORM_WIDEST:
            rows = min(rows, _NORM_ROWS)
        kernel.scratch.append(Value((rows, width), given.itemsize))
        kernel.dispatches += 1
    return kernel
