"""Tracing a deep model quickly: of many blocks alike, a few run and one stands for the rest."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx
from mlx.nn import Module

from ..compat.scheduling import MOST_TASKS, command_buffer_limits
from ..compat.transforms import Arrays, with_vjp
from ..layout.units import walk
from ..plan.buckets import Bucket, Plan
from .loops import Loops

# MLX works on several pieces at once, so enough of them must run to fill its queue.
_FEWEST_PIECES = 12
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
    """A block that stands for `skipped` more, and the one of its kind that follows it."""

    skipped: int
    block: Module
    next_block: Module
    marks: Marks = field(default_factory=Marks)
    next_marks: Marks = field(default_factory=Marks)


class Blocks:
    """Changes `model` for good. Its blocks get classes of their own, for the trainer to patch.

    Without `skip` all of it runs as it is. With `few`, blocks are skipped only if they loop.
    `mark` comes last, so that the tags lie outside any proxy, tiles and checkpoint.
    """

    def __init__(self, model: Any, plan: Plan, tokens: mx.array, skip: bool, few: bool) -> None:
        self.samples: list[Sample] = []
        blocks = list(model.layers)
        self.loops = Loops(blocks if skip else [])
        with _watching(blocks) as calls:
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
            if skip and len(seen) == 1 and seen[0] and id(block) not in shared:
                kind = (type(block), seen[0], trainable[id(block)], _structure(block))
                kinds.setdefault(kind, []).append(block)
        # The tiles of one row fill any queue.
        slow |= 0 < (plan.tile_tokens or 0) < tokens.shape[1]
        skipped: set[int] = set()
        for alike in kinds.values():
            own = [bucket for bucket, found in owners.items() if id(alike[0]) in found]
            (shape, _), *_ = calls[id(alike[0])][0]
            wanted = 0 if slow else _blocks_to_fill_the_queue(own, math.prod(shape))
            count = len(alike) - max(_FEWEST_BLOCKS, wanted)
            if count <= 0:
                continue
            self.samples.append(Sample(count, alike[-2], alike[-1]))
            passing = type("Skipped", (type(alike[0]),), {"__call__": _pass_on})
            for block in alike[1 : 1 + count]:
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
            _mark(sample.next_block, sample.next_marks)


@contextlib.contextmanager
def _watching(blocks: list[Module]) -> Iterator[dict[int, list[Any]]]:
    """For each block: what each call was given, if it returned the like of its first argument."""
    calls: dict[int, list[Any]] = {}

    def subclass(base: Any) -> Any:
        def call(block: Module, *args: Any, **kwargs: Any) -> Any:
            out = base.__call__(block, *args, **kwargs)
            given = [_describe(value) for value in (*args, *kwargs.values())]
            residual = isinstance(out, mx.array) and args and given[0] == _describe(out)
            calls.setdefault(id(block), []).append(residual and tuple(given))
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

    def call(block: Module, x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        out = base.__call__(block, _tagged(x, marks.start, marks.back_end), *args, **kwargs)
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


def _describe(value: Any) -> Any:
    return (value.shape, str(value.dtype)) if isinstance(value, mx.array) else type(value)


def _structure(block: Module) -> tuple[Any, ...]:
    return tuple((name, _describe(value)) for name, *_, value in walk(block))


def _pass_on(_: Module, x: mx.array, *__: Any, **___: Any) -> mx.array:
    return x
