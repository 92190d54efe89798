"""Computing each distinct token of a padded batch once.

In a causal model, tokens with the same history have the same hidden state, and no real token
depends on the padding. So a module that treats each token alone can take the distinct ones as one
row, and its results are spread back. Attention and recurrences still see the padded batch.
"""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx.nn import Module
from mlx.utils import tree_map

from ..compat.arrays import identity, is_float
from .known import treats_tokens_alone
from .wrapping import wrapping

PADDING = -1
_LEAST_STEP, _STEPS_AN_OCTAVE = 32, 16


def rounded_up(count: int) -> int:
    """To one of a few sizes, so that a compiled step meets the same shapes again."""
    step = max(_LEAST_STEP, (1 << count.bit_length()) // (2 * _STEPS_AN_OCTAVE))
    return step * -(-count // step)


class Distinct(NamedTuple):
    """Which places of a batch are computed. The last few of those only fill up a round size.

    A filler's result goes only to padding, so its gradient is exactly zero.
    """

    # For each token that is computed, its place in the flattened batch.
    places: mx.array
    # For each place of the batch, the computed token that gives it its result.
    sources: mx.array
    # The same, with a filler at places that repeat another. None if no place does.
    owners: mx.array | None

    @classmethod
    def of(cls, histories: np.ndarray) -> "Distinct | None":
        """Places with equal numbers have equal histories. None if nothing would be spared."""
        flat = histories.reshape(-1)
        (real,) = (flat != PADDING).nonzero()
        _, firsts, groups = np.unique(flat[real], return_index=True, return_inverse=True)
        size = rounded_up(len(firsts) + 1)
        if size >= flat.size:
            return None
        places = np.full(size, np.argmin(flat), np.int32)
        places[: len(firsts)] = real[firsts]
        sources, owners = (np.full(flat.size, size - 1, np.int32) for _ in range(2))
        sources[real], owners[real[firsts]] = groups, np.arange(len(firsts))
        shaped = [mx.array(array.reshape(histories.shape)) for array in (sources, owners)]
        return cls(mx.array(places), shaped[0], shaped[1] if len(firsts) < len(real) else None)

    def of_rows(self, rows: slice) -> "Distinct | None":
        """For a tile. It reads the values, so the step must not be compiled."""
        sources = np.array(self.sources)[rows]
        return self.of(np.where(sources == len(self.places) - 1, PADDING, sources))

    def gather(self, x: mx.array) -> mx.array:
        if not is_float(x):
            return _taken(x, self.places[None])
        owners = self.sources if self.owners is None else self.owners
        return _moved(x, self.places[None], owners)

    def spread(self, x: mx.array) -> mx.array:
        if not is_float(x):
            return _taken(x, self.sources)
        if self.owners is None:
            return _moved(x, self.sources, self.places[None])
        return _repeated(x, self.sources)


def _taken(x: mx.array, places: mx.array) -> mx.array:
    return mx.take(x.flatten(0, 1), places, axis=0)


def _moved(x: mx.array, there: mx.array, back: mx.array) -> mx.array:
    """No token is repeated, so the gradient is a lookup too, where MLX's would be a scatter."""
    function: Any = mx.custom_function(lambda x, there, _: _taken(x, there))
    function.vjp(lambda given, to_out, _: (_taken(to_out, given[2]), *_no_gradients(given[1:])))
    out: mx.array = function(x, there, back)
    return out


def _repeated(x: mx.array, sources: mx.array) -> mx.array:
    """The gradients of a token's repeats are summed in float32."""

    def vjp(given: tuple[mx.array, ...], to_out: mx.array, _: mx.array) -> tuple[mx.array, ...]:
        x, sources = given
        total = mx.zeros(x.shape[1:]).at[sources].add(to_out.astype(mx.float32))
        return total[None].astype(x.dtype), mx.zeros_like(sources)

    function: Any = mx.custom_function(_taken)
    function.vjp(vjp)
    out: mx.array = function(x, sources)
    return out


def _no_gradients(arrays: Iterable[mx.array]) -> list[mx.array]:
    return [mx.zeros_like(array) for array in arrays]


class _InUse:
    """Remembers its latest gather, since the projections of attention share their input."""

    def __init__(self, distinct: Distinct) -> None:
        self.distinct = distinct
        self._latest: tuple[bytes, mx.array, mx.array] | None = None

    def gather(self, x: mx.array) -> mx.array:
        if self._latest is None or self._latest[0] != identity(x):
            self._latest = identity(x), copy.copy(x), self.distinct.gather(x)
        return copy.copy(self._latest[2])

    def forget(self) -> None:
        self._latest = None


_in_use: ContextVar[_InUse | None] = ContextVar("distinct", default=None)


def distinct_now() -> Distinct | None:
    in_use = _in_use.get()
    return in_use.distinct if in_use else None


@contextlib.contextmanager
def only_distinct(distinct: Distinct | None) -> Iterator[None]:
    """Around a model's call on the batch that `distinct` describes."""
    in_use = _InUse(distinct) if distinct else None
    token = _in_use.set(in_use)
    try:
        yield
    finally:
        _in_use.reset(token)
        if in_use:
            in_use.forget()


def once_each(call: Callable[..., Any], _: Module, /, *args: Any, **kwargs: Any) -> Any:
    """The wrapper for a module that treats each token alone."""
    in_use = _in_use.get()
    if in_use is None or kwargs or not args:
        return call(*args, **kwargs)
    distinct = in_use.distinct
    if not all(_has_tokens(array, distinct.sources.shape) for array in args):
        return call(*args)
    gathered = list(map(in_use.gather, args))
    with only_distinct(None):
        return tree_map(distinct.spread, call(*gathered))


def _has_tokens(value: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(value, mx.array) and value.ndim > 2 and value.shape[:2] == shape


def sparing_repeats(blocks: Iterable[Module]) -> contextlib.AbstractContextManager[None]:
    """Inside, the blocks' known modules follow `only_distinct`. The caller vouches for the rest."""
    return wrapping((module for block in blocks for module in _outermost_known(block)), once_each)


def _outermost_known(value: Any) -> Iterator[Module]:
    """Those with a matrix. A norm costs no more than the gathering would."""
    if isinstance(value, Module) and treats_tokens_alone(value):
        held = (array for inner in value.modules() for array in dict.values(inner))
        if any(isinstance(array, mx.array) and array.ndim > 1 for array in held):
            yield value
    elif isinstance(value, dict | list):
        for item in dict.values(value) if isinstance(value, dict) else value:
            yield from _outermost_known(item)
