"""How a view lies in its buffer, which decides whether the next operation must copy it."""

import math

Strides = tuple[int, ...]


def dense(shape: tuple[int, ...]) -> Strides:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def reshaped(old: tuple[int, ...], strides: Strides, new: tuple[int, ...]) -> Strides | None:
    """The strides of a reshape, or None if it must copy."""
    runs: list[list[int]] = []
    for size, stride in zip(old, strides):
        if size > 1 and runs and runs[-1][1] == size * stride:
            runs[-1] = [runs[-1][0] * size, stride]
        elif size > 1:
            runs.append([size, stride])
    if 0 in new or not runs:
        return dense(new)
    result = []
    for size in new:
        if size > 1 and runs[0][0] == 1:
            runs.pop(0)
        if runs[0][0] % size:
            return None
        runs[0][0] //= size
        result.append(runs[0][0] * runs[0][1])
    return tuple(result)


def transposed(old: tuple[int, ...], strides: Strides, new: tuple[int, ...]) -> Strides:
    """The graph does not give the axes. Where shapes leave a choice, take the last two."""
    if new == (*old[:-2], *old[:-3:-1]):
        return (*strides[:-2], *strides[:-3:-1])
    axes = list(zip(old, strides))
    return tuple(axes.pop([size for size, _ in axes].index(wanted))[1] for wanted in new)


def broadcast(old: tuple[int, ...], strides: Strides, new: tuple[int, ...]) -> Strides:
    added = (0,) * (len(new) - len(old))
    return added + tuple(stride if size > 1 else 0 for size, stride in zip(old, strides))


def in_order(shape: tuple[int, ...], strides: Strides) -> bool:
    """Whether the elements follow each other, row by row."""
    count = math.prod(shape)
    return count <= 1 or reshaped(shape, strides, (count,)) == (1,)


def span(shape: tuple[int, ...], strides: Strides) -> int:
    """The elements from a view's first to its last, which is what MLX calls its data size."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
