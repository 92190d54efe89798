"""What MLX has no call for: an array's identity, buffer and history, and the random key."""

import ctypes
import typing
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np


def is_float(value: Any) -> bool:
    return isinstance(value, mx.array) and mx.issubdtype(value.dtype, mx.floating)


def same_buffer(a: mx.array, b: mx.array) -> bool:
    """MLX's transforms wrap an array in a new Python object, so `is` cannot tell."""
    mx.eval(a, b)
    return np.may_share_memory(np.asarray(a), np.asarray(b))


def identity(array: mx.array) -> bytes:
    """Changes when `array` is changed in place, provided that a copy keeps its old value alive.

    MLX then points the same Python object at a new node. These are the object's own bytes.
    """
    return ctypes.string_at(id(array), type(array).__basicsize__)[object.__basicsize__ :]


def random_key() -> mx.array:
    """The global key. It is the same object until something draws from it."""
    state: Any = mx.random.state
    key: mx.array = state[0]
    return key


def random_words() -> list[int]:
    return typing.cast(list[int], random_key().tolist())


def set_random_key(words: Sequence[int]) -> None:
    """The global key has no setter, but a 64-bit seed is its two words."""
    mx.random.seed(words[0] << 32 | words[1])


def drop_buffer(array: mx.array) -> None:
    """Free the memory of an array that someone else still refers to."""
    array[...] = 0


def raw_bytes(array: mx.array) -> np.ndarray:
    # Flattened by numpy: a dimension in MLX must stay below 2**31.
    if array.size:
        rows = mx.contiguous(array if array.ndim else array[None]).view(mx.uint8)
    else:
        rows = mx.array([])
    mx.eval(rows)
    return np.asarray(rows).reshape(-1)


def writable(array: mx.array) -> np.ndarray:
    """The array's own memory. A graph that has it as a constant sees what is written here."""
    mx.eval(array)
    return np.asarray(array)
