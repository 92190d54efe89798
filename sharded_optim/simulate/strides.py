"""How a view lies in its buffer, which decides whether the next operation must copy it."""

import math

Strides = tuple[int, ...]


def dense(shape: tuple[int, ...]) -> Strides:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def reshaped(old: tuple[int, ...], strides: Strides, new: tuple[int, ...]) -> Strides | None:
    """The strides of a reshape, or None if it must copy."""
    # Axes that follow each other in memory are one run, which may be cut anew.
    sizes: list[int] = []
    steps: list[int] = []
    for size, stride in zip(old, strides):
        if size <= 1:
            continue
        if steps and steps[-1] == size * stride:
            sizes[-1] *= size
            steps[-1] = stride
        else:
            sizes.append(size)
            steps.append(stride)
    if 0 in new or not sizes:
        return dense(new)
    result = []
    run = 0
    for size in new:
        if size > 1 and sizes[run] == 1:
            run += 1
        if sizes[run] % size:
            return None
        sizes[run] //= size
        result.append(sizes[run] * steps[run])
    return tuple(result)


def transposed(old: tuple[int, ...], strides: Strides, new: tuple[int, ...]) -> Strides:
    """The graph does not give the axes. Where shapes leave a choice, take the last two."""
    if new == _last_two_swapped(old):
        return _last_two_swapped(strides)
    sizes, unused = list(old), list(strides)
    result = []
    for wanted in new:
        axis = sizes.index(wanted)
        del sizes[axis]
        result.append(unused.pop(axis))
    return tuple(result)


def _last_two_swapped(values: tuple[int, ...]) -> tuple[int, ...]:
    return (*values[:-2], *reversed(values[-2:]))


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
