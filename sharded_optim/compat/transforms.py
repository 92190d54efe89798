"""Seeing into `mx.grad` and `mx.compile`, and giving existing values a backward function."""

import contextlib
import dis
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import mlx.core as mx

Arrays = Sequence[mx.array]

_local = threading.local()


def _valueless(abort: bool) -> mx.array:
    """An array with no value, leaked from `vmap`. An aborted trace leaves it a tracer."""
    name = "tracer" if abort else "dead"
    if not hasattr(_local, name):

        def leak(x: mx.array) -> mx.array:
            setattr(_local, name, x)
            if abort:
                raise LookupError
            return x

        with contextlib.suppress(LookupError):
            mx.vmap(leak)(mx.array([0]))
    array: mx.array = getattr(_local, name)
    return array


def _meets_tracer(arrays: Sequence[mx.array]) -> bool:
    # `eval` stops at the first such array before it runs anything. It raises ValueError for
    # a tracer while a transform is tracing, and RuntimeError for any other.
    try:
        mx.eval(*arrays, _valueless(abort=False))
    except ValueError:
        return True
    except RuntimeError:
        pass
    return False


def tracing() -> bool:
    """Whether this thread is inside `mx.grad`, `mx.compile` or another transform."""
    return _meets_tracer([_valueless(abort=True)])


def in_backward() -> bool:
    """Whether a transform is taking gradients now. Every array then counts as a tracer."""
    return _meets_tracer([])


def from_compile(arrays: Sequence[mx.array]) -> bool:
    """Whether any of `arrays` comes from an input of a function being compiled or vmapped."""
    return _meets_tracer(arrays) and not in_backward()


def value_of(array: mx.array) -> Any:
    """`array.tolist()`, or None while `mx.compile` is tracing and it has no value."""
    try:
        mx.eval(array)
    except (ValueError, RuntimeError) as error:
        if not str(error).startswith("[eval]"):
            raise  # An error from a stream, which is thrown only once.
        return None
    return array.tolist()


def compile_is_on() -> bool:
    traces = 0

    @mx.compile
    def probe(x: mx.array) -> mx.array:
        nonlocal traces
        traces += 1
        return x

    probe(mx.array(0))
    probe(mx.array(0))
    return traces == 1


def listening_tuple(listener: Callable[[mx.array], Any]) -> type[tuple[mx.array, ...]]:
    """A tuple type that reports its one array whenever it is built, and holds any reply instead.

    `mx.compile` rebuilds tuples in captured state through their type: as a trace starts, as
    it ends, and after every call, before anything is evaluated.
    """

    class Listening(tuple[mx.array, ...]):
        def __new__(cls, items: Iterable[mx.array]) -> "Listening":
            self = super().__new__(cls, items)
            if isinstance(self[0], mx.array):
                reply = listener(self[0])
                if isinstance(reply, mx.array):
                    return super().__new__(cls, [reply])
            return self

    return Listening


def walked_tuple(listener: Callable[[], None]) -> tuple[()]:
    """An empty tuple that reports when state which holds it is walked, outside any transform.

    `mx.eval` walks what it is given before it evaluates any of it.
    """

    class Walked(tuple[()]):
        def __iter__(self) -> Iterator[Any]:
            if not tracing():
                listener()
            return iter(())

    return Walked()


def with_vjp(inputs: Arrays, outputs: Arrays, vjp: Callable[[Arrays, Arrays], Arrays]) -> Arrays:
    """`outputs`, whose backward is `vjp(inputs, cotangents)`: one array per input, never None."""
    # MLX keeps the forward function for as long as the graph. It must not keep the outputs.
    once = [list(outputs)]

    def forward(_: Arrays) -> Arrays:
        if not once:
            raise RuntimeError("Sharded weights do not support mx.vmap or mx.jvp. Use stage=1.")
        return once.pop()

    function: Any = mx.custom_function(forward)
    function.vjp(lambda primals, cotangents, _: list(vjp(primals, cotangents)))
    results: Arrays = function(list(inputs))
    return results


def by_statement() -> bool:
    """In a `__setitem__`: whether Python's `x[key] = value` called it, and not `mx.compile`."""
    frame = sys._getframe(2)
    return frame.f_code.co_code[frame.f_lasti] == dis.opmap["STORE_SUBSCR"]


class Unmapped(tuple[Any, ...]):
    """Holds state that `mx.compile` captures and fills in place, but `tree_map` cannot copy."""

    @classmethod
    def of(cls, state: Any) -> "Unmapped":
        # `tree_map` copies a tuple by calling its class, and this class has only one instance.
        kind: Any = type(cls.__name__, (cls,), {"__new__": lambda *_: only})
        only: Unmapped = tuple.__new__(kind, [state])
        return only
