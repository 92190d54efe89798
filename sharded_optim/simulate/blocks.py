"""Tracing a deep model quickly: of many blocks alike, a few run and one stands for the rest."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.nn import Module

from ..compat.scheduling import MOST_TASKS, command_buffer_limits
from ..compat.transforms import Arrays, with_vjp
from ..layout.units import walk
from ..plan.buckets import Bucket, Plan
from .loops import Loops

# MLX works on several pieces at once, so enough of them must run to fill its queue.
_FEWEST_PIECES = 12
# A steady run of blocks has one before and one after the sample. The last kind supplies those.
_FEWEST_BLOCKS = 3
# No block's forward pass has fewer kernels than this, each of them on an array like its input.
_KERNELS_A_BLOCK = 16


def tag() -> mx.array:
    """A constant by which the operations that use it can be found in a graph."""
    return mx.array([0, 0])  # Not a scalar, which `mx.compile` would merge with its equals.


@dataclass(eq=False)
class Marks:
    """Tags for where a block's forward and its backward start and end."""

    start: mx.array = field(default_factory=tag)
    end: mx.array = field(default_factory=tag)
    back_start: mx.array = field(default_factory=tag)
    back_end: mx.array = field(default_factory=tag)


@dataclass(eq=False)
class Sample:
    """A block that stands for `skipped` more."""

    skipped: int
    block: Module
    marks: Marks = field(default_factory=Marks)


class Blocks:
    """Changes `model` for good. Its blocks get classes of their own, for the trainer to patch.

    Without `skip` all of it runs as it is. With `few`, blocks are skipped only if they loop.
    `mark` comes last, so that the tags lie outside any proxy, tiles and checkpoint.
    """

    def __init__(self, model: Any, plan: Plan, tokens: mx.array, skip: bool, few: bool) -> None:
        self.samples: list[Sample] = []
        blocks = list(model.layers)
        self._last, self.last_marks = blocks[-1], Marks()
        self.loops = Loops(blocks if skip else [])
        structures = {id(block): _structure(block) for block in blocks}
        with _watching(blocks, structures) as calls:
            self.vocabulary = model(tokens).shape[-1]
        # Even folded, a loop is slow to trace.
        slow = self.loops.settle()
        skip &= slow or not few
        owner = {id(place[1]): id(block) for block in blocks for place in walk(block)}
        owners = {b: {owner.get(id(p.container)) for p in b.params} for b in plan.buckets}
        shared = {block for found in owners.values() if len(found) > 1 for block in found}
        trainable = Counter(owner.get(id(p.container)) for p in plan.params if p.trainable)
        kinds: dict[Any, list[Module]] = {}
        for block in blocks:
            seen = calls.get(id(block), [])
            if (
                skip
                and len(seen) == 1
                and seen[0]
                and _is_plain(seen[0].rest)
                and id(block) not in shared
            ):
                kind = (type(block), seen[0], trainable[id(block)], structures[id(block)])
                kinds.setdefault(kind, []).append(block)
        # The tiles of one row fill any queue.
        slow |= 0 < (plan.tile_tokens or 0) < tokens.shape[1]
        skipped: set[int] = set()
        for alike in kinds.values():
            own = [bucket for bucket, found in owners.items() if id(alike[0]) in found]
            (shape, _), *_ = calls[id(alike[0])][0].given
            running = 1
            if alike[-1] is blocks[-1]:
                wanted = 0 if slow else _blocks_to_fill_the_queue(own, math.prod(shape))
                running = max(_FEWEST_BLOCKS, wanted)
            count = len(alike) - running
            if count <= 0:
                continue
            self.samples.append(Sample(count, alike[-min(2, running)]))
            passing = type(
                "Skipped", (type(alike[0]),), {"__call__": _passing_on(calls[id(alike[0])][0])}
            )
            # Of the last kind the first block runs too, since it may be where backward ends.
            for block in alike[running > 1 :][:count]:
                skipped.add(id(block))
                block.__class__ = passing
                # As plain attributes its parts are no parameters, and no search goes through them.
                vars(block).update(block)
                block.clear()
        buckets = [bucket for bucket, found in owners.items() if not found & skipped]
        params = [p for p in plan.params if owner.get(id(p.container)) not in skipped]
        # The plan for the blocks that still run.
        self.plan = replace(plan, params=params, buckets=buckets)

    def mark(self) -> None:
        for sample in self.samples:
            _mark(sample.block, sample.marks)
        if self.samples:
            _mark(self._last, self.last_marks)


class _Call(NamedTuple):
    """What a block was given, and what it returned after the like of its first argument."""

    given: tuple[Any, ...]
    rest: tuple[Any, ...] | None


@contextlib.contextmanager
def _watching(blocks: list[Module], structures: dict[int, Any]) -> Iterator[dict[int, list[Any]]]:
    """For each block its calls, with None for one that returned anything else."""
    calls: dict[int, list[Any]] = {}
    results: dict[Any, Any] = {}

    def subclass(base: Any) -> Any:
        def call(block: Module, *args: Any, **kwargs: Any) -> Any:
            given = _describe((*args, *kwargs.values()))
            key = base, given, structures[id(block)]
            # One like an earlier call need not be made, unless it may leave something in an object.
            if key not in results or not _is_plain(given):
                results[key] = base.__call__(block, *args, **kwargs)
            out = results[key]
            first, *rest = _describe(out if isinstance(out, tuple) else (out,))
            seen = _Call(given, tuple(rest) if isinstance(out, tuple) else None)
            calls.setdefault(id(block), []).append(seen if args and given[0] == first else None)
            return out

        return type(base.__name__, (base,), {"__call__": call})

    subclasses = {base: subclass(base) for base in set(map(type, blocks))}
    for block in blocks:
        block.__class__ = subclasses[type(block)]
    yield calls
    for kind in subclasses.values():
        del kind.__call__


def _mark(block: Module, marks: Marks) -> None:
    base: Any = type(block)

    def call(block: Module, x: mx.array, *args: Any, **kwargs: Any) -> Any:
        out = base.__call__(block, _tagged(x, marks.start, marks.back_end), *args, **kwargs)
        if isinstance(out, tuple):
            return _tagged(out[0], marks.end, marks.back_start), *out[1:]
        return _tagged(out, marks.end, marks.back_start)

    object.__setattr__(block, "__class__", type(base.__name__, (base,), {"__call__": call}))


def _tagged(x: mx.array, forward: mx.array, backward: mx.array) -> mx.array:
    def after(array: mx.array, mark: mx.array) -> Arrays:
        pinned: Any = mx.depends([array], [mark])
        return list(pinned)

    return with_vjp([x], after(x, forward), lambda _, to_x: after(to_x[0], backward))[0]


def _blocks_to_fill_the_queue(buckets: list[Bucket], input_elements: int) -> int:
    """How many blocks like this one MLX may have queued at once."""
    pieces = max((len(bucket.layout.pieces) for bucket in buckets), default=1)
    on_cpu = math.ceil(_FEWEST_PIECES / pieces)
    if mx.default_device() == mx.cpu:
        return on_cpu
    most_kernels, most_elements = command_buffer_limits()
    elements = sum(bucket.layout.size for bucket in buckets) + _KERNELS_A_BLOCK * input_elements
    command_buffers = max(_KERNELS_A_BLOCK / most_kernels, elements / most_elements)
    return max(on_cpu, math.ceil((MOST_TASKS + 1) / command_buffers) + 1)


class _Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


def _describe(value: Any) -> Any:
    if isinstance(value, mx.array):
        return _Array(value.shape, str(value.dtype).rpartition(".")[2])
    if isinstance(value, tuple):
        return tuple(map(_describe, value))
    return value if isinstance(value, str | None) else type(value)


def _is_plain(described: Any) -> bool:
    if type(described) is tuple:
        return all(map(_is_plain, described))
    return not isinstance(described, type) or described in (int, float, bool)


def _like(described: Any) -> Any:
    if isinstance(described, _Array):
        return mx.zeros(described.shape, getattr(mx, described.dtype, mx.bool_))
    if isinstance(described, tuple):
        return tuple(map(_like, described))
    return described() if isinstance(described, type) else described


def _structure(block: Module) -> tuple[Any, ...]:
    return tuple((name, _describe(value)) for name, *_, value in walk(block))


def _passing_on(call: _Call) -> Callable[..., Any]:
    def method(_: Module, x: mx.array, *__: Any, **___: Any) -> Any:
        return x if call.rest is None else (x, *_like(call.rest))

    return method
