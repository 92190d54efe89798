"""Quieting MLX's ring, which writes eleven lines for each socket of a peer that has gone.

It has no setting for that. It writes to C++'s `std::cerr`, which MLX uses for nothing else on this
backend, so that stream is marked as failed. Python's and C's own output are not affected.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator

import mlx.core as mx

# The names of `std::cerr` and of its `clear(state)`, in libc++ and in libstdc++.
_SYMBOLS = (
    ("_ZNSt3__14cerrE", "_ZNSt3__18ios_base5clearEj"),
    ("_ZSt4cerr", "_ZNSt9basic_iosIcSt11char_traitsIcEE5clearESt12_Ios_Iostate"),
)
_GOOD, _BAD = 0, 1
_WORD = ctypes.sizeof(ctypes.c_void_p)


@contextlib.contextmanager
def without_ring_log() -> Iterator[None]:
    """A lost peer still raises its error. With another C++ library, this does nothing."""
    set_state = _state_setter(ctypes.CDLL(mx.__file__))
    set_state(_BAD)
    try:
        yield
    finally:
        set_state(_GOOD)


def _state_setter(library: ctypes.CDLL) -> Callable[[int], None]:
    for stream, method in _SYMBOLS:
        if hasattr(library, stream) and hasattr(library, method):
            clear = library[method]
            clear.argtypes, clear.restype = [ctypes.c_void_p, ctypes.c_uint], None
            # An `ostream` is one pointer to its virtual table, and then the part with the state.
            state = ctypes.addressof(ctypes.c_char.in_dll(library, stream)) + _WORD
            return functools.partial(clear, state)
    return lambda state: None
