"""Captured state that `mx.compile` sees and `mx.eval` does not.

A lazy read of a file must be a new input of each compiled call, or MLX keeps what it read for
good. But trainers evaluate the state that they capture, which would read everything at once. MLX
walks a tuple through `__iter__` in both cases, and only the C stack tells who is walking. So the
return addresses of each walk are learned once, on a small function.
"""

import ctypes
import enum
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import mlx.core as mx

from .transforms import tracing

_FRAMES = 128


class _Walk(enum.IntEnum):
    """The first call of a compiled function walks the state in this order. Later ones skip 1-4."""

    INPUTS = 0
    COUNT_TRACERS = 1
    PUT_TRACERS = 2
    OUTPUTS = 3
    REMOVE_TRACERS = 4
    PUT_OUTPUTS = 5


def _stack() -> set[int]:
    frames = (ctypes.c_void_p * _FRAMES)()
    return set(filter(None, frames[: ctypes.pythonapi.backtrace(frames, _FRAMES)]))


@functools.cache
def _marks() -> dict[_Walk, set[int]]:
    """For each walk, the return addresses that are always on its stack and never on another's."""
    seen: list[set[int]] = []

    class Probe(tuple[Any, ...]):
        def __iter__(self) -> Iterator[Any]:
            seen.append(_stack())
            return iter(())

    states: list[Any] = [[Probe()], [{"": ([Probe()],)}]] * 4
    for state in states:
        mx.compile(lambda: None, inputs=state, outputs=state)()
        mx.eval(state)
    period = len(_Walk) + 1
    if len(seen) != period * len(states):
        raise LookupError
    marks = {}
    for walk in _Walk:
        always = set.intersection(*seen[walk::period])
        others = [stack for index, stack in enumerate(seen) if index % period != walk]
        marks[walk] = always.difference(*others)
    return marks


class Supply:
    """Gives each compiled call fresh inputs. Put `state` in what the call captures.

    Any other walk of the state, as by `mx.eval` before it starts, calls `walked`. Where the walks
    cannot be told apart that is all of them, so `mx.compile` must be off.
    """

    def __init__(
        self,
        fresh: Callable[[], dict[Any, mx.array]],
        walked: Callable[[], None],
        tells_walks_apart: bool = True,
    ) -> None:
        # While a trace is open: the stand-ins for `fresh()`, once for each time it was captured.
        self.traced: list[dict[Any, mx.array]] = []
        self._fresh, self._walked = fresh, walked
        self._keys: list[Any] = []
        # How many times the open trace has put its stand-ins in the state.
        self._open_captures = 0
        # Inside a transform a call is not compiled, and uses the outer trace's inputs.
        self._nested = False
        marks = _marks() if tells_walks_apart else {}
        supply = self

        class Inputs(tuple[Any, ...]):
            def __new__(cls, items: Iterable[mx.array] = ()) -> "Inputs":
                if tracers := dict(zip(supply._keys, items)):
                    supply.traced.append(tracers)
                return super().__new__(cls)

            def __iter__(self) -> Iterator[mx.array]:
                stack = _stack() if marks else set()
                walk = next((walk for walk in marks if marks[walk] & stack), None)
                return supply._walk(walk)

        self.state = Inputs()

    def _walk(self, walk: _Walk | None) -> Iterator[mx.array]:
        if walk is None:
            if not tracing():
                self._walked()
        elif walk is _Walk.INPUTS:
            self._nested = tracing()
            if not self._nested:
                self._open_captures = 0  # A trace that raised was never closed.
        elif walk is _Walk.PUT_TRACERS:
            self._open_captures += 1
        elif walk is _Walk.REMOVE_TRACERS:
            self._open_captures -= 1
        if not self._open_captures:
            self.traced = []
        if walk is None or walk >= _Walk.OUTPUTS or self._nested:
            return iter(())
        inputs = self._fresh()
        self._keys = list(inputs)
        return iter(inputs.values())


def supplies_compile_alone() -> bool:
    """Whether a `Supply` can tell the walks apart, with this MLX and this C library."""
    try:
        return _probe()
    except (AttributeError, LookupError, TypeError, ValueError):
        return False


def _probe() -> bool:
    made: list[int] = []
    walks: list[None] = []

    def fresh() -> dict[Any, mx.array]:
        made.append(len(made))
        return {"": mx.array(made[-1])}

    if not all(_marks().values()):
        return False
    supply = Supply(fresh, lambda: walks.append(None))
    state = [supply.state]
    call: Any = mx.compile(lambda: supply.traced[0][""] + 1, inputs=state, outputs=state)
    for _ in range(2):
        first = len(made)
        result = call()
        count = len(made)
        mx.eval(state)
        if result.item() != first + 1 or len(made) != count or supply.traced:
            return False
    return len(walks) == 2
