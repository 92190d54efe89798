"""Checks, in about a millisecond, that the installed MLX behaves as this package relies on.

These are for what has no way round it, so a failure is a refusal. What does have one is probed
where it is used: see "What we rely on" in `docs/architecture.md`.
"""

import copy
import functools
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import mlx.core as mx
from mlx.nn import Dropout, Module
from mlx.optimizers import Optimizer
from mlx.utils import tree_map

from .arrays import identity, random_key, random_words, same_buffer, set_random_key, writable
from .formulas import formula
from .handles import MlxChanged, as_subclass
from .history import SOURCE_MARK, History, mark_source
from .library import drops_out, frozen_keys, schedules, settings_of
from .scheduling import awaited, depends, paced, row
from .transforms import (
    Unmapped,
    from_compile,
    in_backward,
    listening_tuple,
    tracing,
    value_of,
    walked_tuple,
)

# Adding up so many numbers takes some milliseconds, which is far longer than queueing a wait.
_SLOW_SUM = 2**21
_TRIES = 3


class _Twin(mx.array):
    __slots__ = ()


def _inside(transform: Any, probe: Callable[[mx.array], Any]) -> Any:
    """What `probe` returns when it is called inside `transform`."""
    results = []

    def function(x: mx.array) -> mx.array:
        results.append(probe(x))
        return x.sum()

    transform(function)(mx.array([1.0]))
    return results[-1]


def _sees_transforms() -> bool:
    return not tracing() and _inside(mx.grad, lambda _: tracing())


def _sees_backward() -> bool:
    seen = []

    def vjp(primal: mx.array, cotangent: mx.array, output: mx.array) -> mx.array:
        seen.append(in_backward())
        return cotangent

    function: Any = mx.custom_function(lambda x: x)
    function.vjp(vjp)
    mx.grad(function)(mx.array(1.0))
    return seen == [True] and not _inside(mx.grad, lambda _: in_backward())


def _rebuilds_tuples() -> bool:
    heard: list[mx.array] = []
    state = [listening_tuple(heard.append)([mx.array(0)])]
    compiling = _inside(partial(mx.compile, inputs=state, outputs=state), value_of) is None
    return len(heard) > 2 or not compiling


def _walks_tuples() -> bool:
    walks: list[None] = []
    mx.eval([walked_tuple(lambda: walks.append(None))])
    return bool(walks)


def _is_not_copied() -> bool:
    state = Unmapped.of([mx.array(0)])
    return tree_map(lambda leaf: leaf, state) is state


def _shows_edits() -> bool:
    array = mx.array([1.0])
    original = copy.copy(array)
    before = identity(array)
    unmoved = value_of(original + array) == [2.0] and identity(array) == before
    array[0] = 2
    return unmoved and identity(array) != before


def _restores_key() -> bool:
    words = random_words()
    set_random_key(words)
    return random_words() == words


def _draws_from_the_key() -> bool:
    """A draw replaces the key's object, and is repeated once the old value is assigned to it."""
    words, key = random_words(), random_key()
    before = copy.copy(key)
    try:
        is_steady = random_key() is key
        first = mx.random.uniform()
        has_moved = random_key() is not key
        random_key()[...] = before
        return is_steady and has_moved and mx.random.uniform().item() == first.item()
    finally:
        set_random_key(words)


def _shares_memory() -> bool:
    array = mx.array([1, 2], mx.uint8)
    writable(array)[0] = 3
    return bool(value_of(array + 1) == [4, 3])


def _reads_history() -> bool:
    known = mx.exp(mx.ones(2))
    history = History([mark_source(depends([known], [known])[0].sum().astype(mx.int32))], [known])
    kinds = [node.kind for node in history.nodes]
    made = len(history.nodes[0].inputs) == 1 and history.names[0] in history.makers
    return made and kinds[-5:] == ["Depends", "Sum", "Squeeze", "AsType", SOURCE_MARK]


def _row_is_a_view() -> bool:
    matrix = mx.array([[1], [2]])
    return same_buffer(row(matrix, 1), matrix)


def _paces_without_copying() -> bool:
    array = mx.array([1])
    return same_buffer(paced(array, 2), array)


def _tells_elementwise() -> bool:
    _, exp_is_elementwise = formula(mx.exp, mx.ones(2))
    _, sum_is_elementwise = formula(mx.sum, mx.ones(2))
    return exp_is_elementwise and not sum_is_elementwise


def _keeps_the_node() -> bool:
    array = mx.ones(1)
    return identity(as_subclass(_Twin, array)) == identity(array)


def _host_waits() -> bool:
    """If the host waits for a slow sum, a change to its last term afterwards comes too late."""
    last_term = mx.array([0])
    memory = writable(last_term)
    with mx.stream(mx.Device(mx.cpu)):
        total = mx.broadcast_to(mx.array(0), (_SLOW_SUM,)).sum() + last_term
        mx.async_eval(awaited(total, []))
    memory[0] = 1
    return bool(total.item() == 0)


_FOR_TRAINING: dict[str, Callable[[], bool]] = {
    "tracing": _sees_transforms,
    "in_backward": _sees_backward,
    "from_compile": lambda: _inside(mx.vmap, lambda x: from_compile([x])),
    "listening_tuple": _rebuilds_tuples,
    "Unmapped": _is_not_copied,
    "identity": _shows_edits,
    "set_random_key": _restores_key,
    "random_key": _draws_from_the_key,
    "row": _row_is_a_view,
    "paced": _paces_without_copying,
    "formula": _tells_elementwise,
    "History": _reads_history,
    "as_subclass": _keeps_the_node,
    "frozen_keys": lambda: frozen_keys(Module()) == set(),
    "drops_out": lambda: drops_out(Dropout(0.5)),
    "schedules": lambda: "step" in schedules(Optimizer({"step": abs})),
    "settings_of": lambda: not settings_of(Optimizer()),
}
_FOR_THE_DISK = {
    "tracing": _sees_transforms,
    "writable": _shares_memory,
    "walked_tuple": _walks_tuples,
}


def check_mlx() -> None:
    """Before a model is wrapped, or a step of it is planned."""
    _check(_FOR_TRAINING)


def check_mlx_for_the_disk() -> None:
    """Before weights are read from files straight into arrays."""
    _check(_FOR_THE_DISK)


@functools.cache
def check_mlx_waits() -> None:
    """Before a GPU is given transfers. Once it has passed, it is not run again."""
    # MLX counts the tasks of all threads together, so another thread's work can spoil one try.
    _check({"awaited": lambda: any(_host_waits() for _ in range(_TRIES))})


def _check(probes: Mapping[str, Callable[[], bool]]) -> None:
    for name, probe in probes.items():
        try:
            passes = probe()
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            passes = False
        if not passes:
            raise MlxChanged(
                f"This MLX release has changed what sharded_optim.compat's `{name}` relies on"
            )
