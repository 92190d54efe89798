"""Operations on every parameter at once, built from narrow nodes.

`mx.compile` takes time cubic in the width of a node with many inputs and many outputs: half a
minute for one node around the 400 parameters of a 4B model.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from .scheduling import row
from .transforms import Arrays, with_vjp

_WIDTH = 8


def _chunks(arrays: Arrays) -> list[Arrays]:
    return [arrays[start : start + _WIDTH] for start in range(0, len(arrays), _WIDTH)]


def all_after(arrays: Arrays, link: mx.array) -> list[mx.array]:
    """`link` must have no gradient."""
    pinned: Any = (mx.depends(list(chunk), [link]) for chunk in _chunks(arrays))
    return [array for chunk in pinned for array in chunk]


def flat_of(arrays: Arrays) -> mx.array:
    return mx.concatenate([array.reshape(-1) for array in arrays])


def split_flat(flat: mx.array, sizes: Sequence[int]) -> list[mx.array]:
    """Cut in a tree of slices, so that no array has more than a few users."""
    if len(sizes) == 1:
        return [flat]
    step = math.ceil(len(sizes) / _WIDTH)
    parts = []
    start = 0
    for first in range(0, len(sizes), step):
        group = sizes[first : first + step]
        end = start + sum(group)
        parts += split_flat(flat[start:end], group)
        start = end
    return parts


def unstack(stacked: mx.array) -> list[mx.array]:
    rows = stacked.shape[0]
    if rows <= _WIDTH:
        return [row(stacked, index) for index in range(rows)]
    step = math.ceil(rows / _WIDTH)
    return [one for start in range(0, rows, step) for one in unstack(stacked[start : start + step])]


def gate_all(values: Arrays, vjp: Callable[[Arrays, Arrays], Arrays]) -> list[mx.array]:
    """`with_vjp(values, values, vjp)`: one backward, after that of every use of any value.

    Each chunk passes a node before a hub and one after it. Backward runs them in reverse: those
    after note the cotangents, the hub calls `vjp`, and those before hand out its results.
    """
    chunks = _chunks(values)
    noted: dict[int, Arrays] = {}
    results: dict[int, Arrays] = {}

    def before(index: int) -> Arrays:
        return with_vjp(chunks[index], chunks[index], lambda *_: results.pop(index))

    def hub_vjp(primals: Arrays, _: Arrays) -> Arrays:
        cotangents: list[mx.array] = []
        for index, chunk in enumerate(chunks):
            cotangents += noted.pop(index) if index in noted else _zeros(chunk)
        results.update(enumerate(_chunks(vjp(values, cotangents))))
        return _zeros(primals)

    def after(index: int, chunk: Arrays) -> Arrays:
        def note(primals: Arrays, cotangents: Arrays) -> Arrays:
            noted[index] = cotangents
            return _zeros(primals)

        return with_vjp([*chunk, hub], chunk, note)

    entered = [before(index) for index in range(len(chunks))]
    (hub,) = with_vjp([chunk[0] for chunk in entered], [mx.array(0.0)], hub_vjp)
    return [value for index, chunk in enumerate(entered) for value in after(index, chunk)]


def _zeros(arrays: Sequence[mx.array]) -> list[mx.array]:
    return [mx.zeros_like(array) for array in arrays]
