"""Running several micro-batches' forward passes side by side, so that each unit opens once.

Each pass is a coroutine, a *strand*. Where it needs a unit it waits, until all the others wait too
or have ended. One function then serves them all. They are greenlets, and not threads, because MLX
keeps its streams and the state of a transform for each thread.
"""

from collections.abc import Callable, Hashable, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any, TypeVar

import mlx.core as mx
from greenlet import getcurrent, greenlet
from mlx.nn import Module

from ..compat.scheduling import link_after
from .calls import Calls

T = TypeVar("T")


@dataclass
class _Request:
    """What a strand waits for. Those with one `key` are served by one call of `serve`."""

    key: Hashable
    given: Any
    serve: Callable[[Sequence[Any]], Sequence[Any]]


@dataclass(eq=False)
class _Strand:
    """Not yet started; then waiting, with a `request`, as often as need be; then ended."""

    coroutine: greenlet
    stack: list[Module]
    latest_input: mx.array | None
    request: _Request | None = None
    result: Any = None


class Fold:
    """Idle, except during `run`."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._strands: list[_Strand] = []

    @property
    def active(self) -> bool:
        return bool(self._strands)

    @property
    def in_strand(self) -> bool:
        return any(strand.coroutine is getcurrent() for strand in self._strands)

    def run(self, functions: Sequence[Callable[[], T]]) -> list[T]:
        calls = self._calls
        outer = calls.stack
        self._strands = [_Strand(greenlet(f), list(outer), calls.latest_input) for f in functions]
        try:
            for strand in self._strands:
                strand.coroutine.gr_context = copy_context()  # It would start with an empty one.
                self._resume(strand)
            while waiting := [strand for strand in self._strands if strand.request]:
                self._serve_first(waiting)
            return [strand.result for strand in self._strands]
        finally:
            strands, self._strands = self._strands, []
            for strand in strands:
                if strand.coroutine:  # It is still waiting, because another has raised.
                    calls.stack = strand.stack
                    strand.coroutine.throw()
            calls.stack = outer

    def join(self, key: Hashable, given: Any, serve: Callable[[Sequence[Any]], Sequence[T]]) -> T:
        """This strand's result of `serve`, which gets what all those with this key have given."""
        if not self.in_strand:
            return serve([given])[0]
        scheduler = getcurrent().parent
        assert scheduler is not None
        result: T = scheduler.switch(_Request(key, given, serve))
        return result

    def _serve_first(self, waiting: list[_Strand]) -> None:
        """Strands that have taken another way wait on, and are served later."""
        requests = {strand: strand.request for strand in waiting if strand.request}
        first = requests[waiting[0]]
        served = [strand for strand, request in requests.items() if request.key == first.key]
        inputs = [s.latest_input for s in served if s.latest_input is not None]
        self._calls.stack = served[0].stack
        self._calls.latest_input = link_after(inputs) if inputs else None
        results = first.serve([requests[strand].given for strand in served])
        for strand, result in zip(served, results):
            self._resume(strand, result)

    def _resume(self, strand: _Strand, *result: Any) -> None:
        self._calls.stack, self._calls.latest_input = strand.stack, strand.latest_input
        value = strand.coroutine.switch(*result)
        strand.latest_input = self._calls.latest_input
        if strand.coroutine.dead:
            strand.request, strand.result = None, value
        else:
            strand.request = value
