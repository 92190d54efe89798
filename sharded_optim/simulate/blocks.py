"""Tracing a deep model quickly: of many blocks alike, a few run and one stands for the rest."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
from mlx.nn import Module

from ..compat.scheduling import MOST_TASKS, command_buffer_limits
from ..layout.units import walk
from ..plan.buckets import Bucket, Plan
from .loops import Loops

# MLX works on several pieces at once, so enough of them must run to fill its queue.
_FEWEST_PIECES = 12
_FEWEST_BLOCKS = 3
# No block's forward pass has fewer kernels than this, each of them on an array like its input.
_KERNELS_A_BLOCK = 16


def _tag() -> mx.array:
    return mx.array([0, 0])  # Not a scalar, which `mx.compile` would merge with its equals.


@dataclass(eq=False)
class Sample:
    """A block that stands for `skipped` more. Tags mark its call, and its successor's end."""

    skipped: int
    start: mx.array = field(default_factory=_tag)
    end: mx.array = field(default_factory=_tag)
    next_end: mx.array = field(default_factory=_tag)


class Blocks:
    """Changes `model` for good. Its blocks get classes of their own, for the trainer to patch.

    Without `skip` all of it runs as it is. With `few`, blocks are skipped only if they loop.
    """

    def __init__(self, model: Any, plan: Plan, tokens: mx.array, skip: bool, few: bool) -> None:
        self._calls: dict[int, list[Any]] | None = {}
        self.samples: list[Sample] = []
        self._tags: dict[int, tuple[mx.array, mx.array]] = {}
        self._skipped: set[int] = set()
        blocks = list(model.layers)
        subclasses = {base: self._subclass(base) for base in set(map(type, blocks))}
        for block in blocks:
            block.__class__ = subclasses[type(block)]
        self.loops = Loops(blocks if skip else [])
        self.vocabulary = model(tokens).shape[-1]
        # Even folded, a loop is slow to trace.
        slow = self.loops.settle()
        skip &= slow or not few
        calls, self._calls = self._calls, None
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
        for alike in kinds.values():
            own = [bucket for bucket, found in owners.items() if id(alike[0]) in found]
            (shape, _), *_ = calls[id(alike[0])][0]
            wanted = 0 if slow else _blocks_to_fill_the_queue(own, math.prod(shape))
            skipped = len(alike) - max(_FEWEST_BLOCKS, wanted)
            if skipped <= 0:
                continue
            self.samples.append(sample := Sample(skipped))
            self._tags[id(alike[-2])] = sample.start, sample.end
            self._tags[id(alike[-1])] = _tag(), sample.next_end
            for block in alike[1 : 1 + skipped]:
                self._skipped.add(id(block))
                block.freeze()
                block.__class__ = type("Skipped", (type(block),), {"__call__": _pass_on})
        buckets = [bucket for bucket, found in owners.items() if not found & self._skipped]
        params = [p for p in plan.params if owner.get(id(p.container)) not in self._skipped]
        # The plan for the blocks that still run.
        self.plan = Plan(plan.stage, plan.partition, params, buckets)

    def _subclass(self, base: Any) -> type:
        def call(block: Module, *args: Any, **kwargs: Any) -> Any:
            if tags := self._tags.get(id(block)):
                out = base.__call__(block, mx.depends(args[0], tags[0]), *args[1:], **kwargs)
                return mx.depends(out, tags[1])
            out = base.__call__(block, *args, **kwargs)
            if self._calls is not None:
                given = [_describe(value) for value in (*args, *kwargs.values())]
                residual = isinstance(out, mx.array) and args and given[0] == _describe(out)
                self._calls.setdefault(id(block), []).append(residual and tuple(given))
            return out

        return type(base.__name__, (base,), {"__call__": call})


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
