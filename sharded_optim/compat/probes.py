"""Checks, in about a millisecond, that the installed MLX behaves as this package relies on."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
from mlx.nn import Dropout, Module
from mlx.optimizers import Optimizer

from .arrays import as_subclass, identity, random_words, same_buffer, set_random_key, writable
from .formulas import formula
from .history import SOURCE_MARK, History, mark_source
from .library import drops_out, frozen_keys, schedules
from .scheduling import depends, paced, row
from .transforms import from_compile, listening_tuple, tracing, value_of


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


def _rebuilds_tuples() -> bool:
    heard: list[mx.array] = []
    state = [listening_tuple(heard.append)([mx.array(0)])]
    compiling = _inside(partial(mx.compile, inputs=state, outputs=state), value_of) is None
    return len(heard) > 2 or not compiling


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


_PROBES: dict[str, Callable[[], bool]] = {
    "tracing": lambda: not tracing() and _inside(mx.grad, lambda _: tracing()),
    "from_compile": lambda: _inside(mx.vmap, lambda x: from_compile([x])),
    "listening_tuple": _rebuilds_tuples,
    "identity": _shows_edits,
    "set_random_key": _restores_key,
    "row": _row_is_a_view,
    "paced": _paces_without_copying,
    "formula": _tells_elementwise,
    "History": _reads_history,
    "as_subclass": _keeps_the_node,
    "frozen_keys": lambda: frozen_keys(Module()) == set(),
    "drops_out": lambda: drops_out(Dropout(0.5)),
    "schedules": lambda: "step" in schedules(Optimizer({"step": abs})),
}


_OFFLOAD_PROBES = {"writable": _shares_memory}


def _passes(probe: Callable[[], bool]) -> bool:
    try:
        return probe()
    except (AttributeError, LookupError, TypeError, ValueError):
        return False


def check_mlx(offload: bool = False) -> None:
    probes = _PROBES | _OFFLOAD_PROBES if offload else _PROBES
    for name, probe in probes.items():
        if not _passes(probe):
            raise RuntimeError(
                f"This MLX release has changed what sharded_optim.compat's `{name}` relies on. "
                "Upgrade sharded-optim, or install an earlier MLX."
            )
