"""The C++ value inside an `mx.array`. All reads and writes of raw pointers start here.

That value is a *handle*: one `shared_ptr`, which is the address of a node of the graph and the
address of its count of owners. `handles_are_known` checks this by reading alone, and no function
here touches a handle unless it has.
"""

import copy
import ctypes
import functools
import os
import struct

import mlx.core as mx

HANDLE_BYTES = 16
# In libc++ and in libstdc++, the count of owners follows a pointer to a virtual table.
_OWNERS_AT = 8


class MlxChanged(ValueError):
    """The installed MLX is not as this package relies on, and there is no way round it."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what}. Upgrade sharded-optim, or install an earlier MLX.")


def peek(address: int, size: int) -> bytes:
    """Read memory through a pipe, so that a bad address is an OSError and not a crash."""
    reader, writer = os.pipe()
    try:
        return os.read(reader, os.write(writer, (ctypes.c_char * size).from_address(address)))
    finally:
        os.close(reader)
        os.close(writer)


@functools.cache
def handles_are_known() -> bool:
    """Whether copies of an array have equal handles, and each adds one to the count of owners."""
    array, other = mx.array(0), mx.array(0)
    if not object.__basicsize__ < _offset_in(array) <= mx.array.__basicsize__ - HANDLE_BYTES:
        return False
    node, count = _words_of(array)
    try:
        before = _owners(count)
        twin = copy.copy(array)
        after = _owners(count)
    except (OSError, ValueError):
        return False
    is_shared = list(_words_of(twin)) == [node, count]
    return is_shared and after == before + 1 and _words_of(other)[0] != node


def handle_of(array: mx.array) -> bytes:
    return bytes(_checked_words_of(array))


def array_of(handle: bytes) -> mx.array:
    """A Python array for a live handle. A blank array is lent it while MLX makes a true copy."""
    blank = mx.array(0)
    words = _checked_words_of(blank)
    own = list(words)
    try:
        words[:] = list(struct.unpack("QQ", handle))
        return copy.copy(blank)
    finally:
        words[:] = own


def as_subclass(kind: type, array: mx.array) -> mx.array:
    """The same node in an object of class `kind`, where `kind(array)` would add a copy.

    From Python 3.15 on, an array's `__class__` cannot be set. So two new objects trade their
    handles, which leaves each node with as many owners as it had.
    """
    twin: mx.array = kind(0)
    donor = copy.copy(array)
    ours, theirs = _checked_words_of(twin), _checked_words_of(donor)
    ours[:], theirs[:] = list(theirs), list(ours)
    return twin


def _checked_words_of(array: mx.array) -> "ctypes.Array[ctypes.c_uint64]":
    if not handles_are_known():
        raise MlxChanged("This MLX release lays out its arrays in a new way")
    return _words_of(array)


def _words_of(array: mx.array) -> "ctypes.Array[ctypes.c_uint64]":
    return (ctypes.c_uint64 * 2).from_address(id(array) + _offset_in(array))


def _offset_in(array: mx.array) -> int:
    """A nanobind object starts with the offset of its C++ value, after Python's own header."""
    return ctypes.c_int32.from_address(id(array) + object.__basicsize__).value


def _owners(count: int) -> int:
    return int.from_bytes(peek(count + _OWNERS_AT, 4), "little")
