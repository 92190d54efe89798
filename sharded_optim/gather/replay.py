"""The backward of a layer, over other weights than its forward used.

A *layer* is a module that holds arrays, together with its children if they have none of their own.
"""

import mlx.core as mx

from ..compat.arrays import is_float
from ..compat.merging import unmerged
from ..compat.transforms import Arrays
from .functional.call import Call


def replay(call: Call, inputs: Arrays, weights: Arrays, cotangent: mx.array) -> Arrays:
    """The gradients of `inputs` and then of `weights`.

    The replayed output is dead code, so forward runs again only as far as a gradient needs its
    values: not at all in a `Linear`. Every array goes in as a primal: closing over one would make
    tracing quadratic.
    """
    count = len(inputs)
    frozen = {count + index for index, hole in enumerate(call.module.holes) if hole.frozen}

    def forward(*primals: mx.array) -> mx.array:
        arrays = [
            array if is_float(array) and index not in frozen else mx.stop_gradient(array)
            for index, array in enumerate(primals)
        ]
        out: mx.array = call(arrays[:count], arrays[count:])
        return out

    return mx.vjp(forward, unmerged([*inputs, *weights]), [cotangent])[1]
