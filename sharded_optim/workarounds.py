"""What we need from MLX and it has no call for. `tests/test_workarounds.py` pins each one."""

import contextlib
import ctypes
import io
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

_local = threading.local()
_CPU_RUN_AHEAD = 110


def _placeholder(abort: bool) -> mx.array:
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
    # `eval` stops at the first placeholder before it runs anything. It raises ValueError for
    # a tracer while a transform is tracing, and RuntimeError for any other.
    try:
        mx.eval(*arrays, _placeholder(abort=False))
    except ValueError:
        return True
    except RuntimeError:
        pass
    return False


def tracing() -> bool:
    """Whether this thread is inside `mx.grad`, `mx.compile` or another transform."""
    return _meets_tracer([_placeholder(abort=True)])


def from_compile(arrays: Sequence[mx.array]) -> bool:
    """Whether any of `arrays` comes from an input of a function being compiled or vmapped."""
    # During backward every array counts as a tracer, and nothing can be told.
    return _meets_tracer(arrays) and not _meets_tracer([])


def value_of(array: mx.array) -> Any:
    """`array.tolist()`, or None while `mx.compile` has a placeholder in its place."""
    try:
        mx.eval(array)
    except (ValueError, RuntimeError) as error:
        if not str(error).startswith("[eval]"):
            raise  # An error from a stream, which is thrown only once.
        return None
    return array.tolist()


def same_buffer(a: mx.array, b: mx.array) -> bool:
    """MLX's transforms wrap an array in a new Python object, so `is` cannot tell."""
    mx.eval(a, b)
    return np.may_share_memory(np.asarray(a), np.asarray(b))


def identity(array: mx.array) -> bytes:
    """Changes when `array` is changed in place, provided that a copy keeps its old value alive.

    MLX then points the same Python object at a new node. These are the object's own bytes.
    """
    return ctypes.string_at(id(array), type(array).__basicsize__)[object.__basicsize__ :]


def follows_all_sum(array: mx.array) -> bool:
    """Whether the unevaluated graph of `array` holds an `all_sum`."""
    graph = io.StringIO()
    mx.export_to_dot(graph, array)
    return "AllReduce" in graph.getvalue()


def listening_tuple(listener: Callable[[mx.array], None]) -> type[tuple[mx.array, ...]]:
    """A tuple type that reports its one array whenever it is built.

    `mx.compile` rebuilds tuples in captured state through their type: as a trace starts, as
    it ends, and after every call, before anything is evaluated.
    """

    class Listening(tuple[mx.array, ...]):
        def __new__(cls, items: Iterable[mx.array]) -> "Listening":
            self = super().__new__(cls, items)
            if isinstance(self[0], mx.array):
                listener(self[0])
            return self

    return Listening


def paced(array: mx.array, nodes: int = _CPU_RUN_AHEAD) -> mx.array:
    """`array`, behind a run of empty nodes, so that what made it is freed before it is used.

    The CPU backend allocates a node's output when it queues the node, up to a hundred nodes
    before it runs, and frees the inputs only afterwards.
    """
    if mx.default_device().type != mx.cpu:
        return array
    link: Any = mx.depends(mx.array(0), array)
    for _ in range(nodes):
        link = mx.depends(link, link)
    result: Any = mx.depends(array, link)
    return result  # type: ignore[no-any-return]


def row(matrix: mx.array, index: int) -> mx.array:
    """`matrix[index]` as a view. Indexing with an integer copies."""
    return matrix[index : index + 1].squeeze(0)


def in_one_kernel(apply: mx.array, old: mx.array, others: Sequence[mx.array]) -> mx.array:
    """`old` if `apply` is false, made to seem computed from `others`.

    `mx.compile` gives one kernel several results only if the last is computed from the rest.
    """
    for other in others:
        old = mx.where(apply, other.astype(old.dtype), old)
    return old


def random_key() -> mx.array:
    """The global key. It is the same object until something draws from it."""
    state: Any = mx.random.state
    key: mx.array = state[0]
    return key


def set_random_key(words: Sequence[int]) -> None:
    """The global key has no setter, but a 64-bit seed is its two words."""
    mx.random.seed(words[0] << 32 | words[1])


def drop_buffer(array: mx.array) -> None:
    """Free the memory of an array that someone else still refers to."""
    array[...] = 0
