"""One block's figures, as a plan works them out and as they are measured."""

import gc
import time
from typing import NamedTuple

import mlx.core as mx
from mlx.nn import Module, value_and_grad
from mlx.utils import tree_flatten

from ..compat.graph import Graph
from .lifetimes import Lifetimes
from .speeds import Speeds
from .work import Tally


class BlockFigures(NamedTuple):
    """Of a forward and a backward pass. The bytes are beyond the weights and the input."""

    saved: int
    peak: int
    seconds: float


def planned(block: Module, x: mx.array, mask: object, speeds: Speeds) -> BlockFigures:
    loss, gradients = _passes(block, x, mask)
    held = [x, *dict(tree_flatten(block.parameters())).values()]
    graph = Graph([loss, *gradients], held)
    ends = [graph.value(gradient) for gradient in gradients]
    played = Lifetimes(ends, (), [[graph.value(loss)], []])
    turn = played.order.index(graph.value(loss).producer)  # type: ignore[arg-type]
    saved = sum(
        buffer.nbytes for buffer in played.buffers if 0 <= buffer.born <= turn < buffer.last_read
    )
    work = Tally(played.order, played.tasks).work(graph.value(loss), ends[0], -1, 1)
    seconds = sum(map(speeds.seconds, (work.forward, work.backward, work.update)))
    return BlockFigures(saved, max(played.growth(played.buffers)), seconds)


def measured(block: Module, x: mx.array, mask: object) -> BlockFigures:
    mx.eval(_passes(block, x, mask))  # A kernel's first use also compiles it.
    loss, gradients = _passes(block, x, mask)
    gc.collect()
    mx.synchronize()
    mx.reset_peak_memory()
    before, began = mx.get_active_memory(), time.perf_counter()
    mx.eval(loss)
    mx.synchronize()
    saved = mx.get_active_memory() - before
    mx.eval(gradients)
    return BlockFigures(saved, mx.get_peak_memory() - before, time.perf_counter() - began)


def _passes(block: Module, x: mx.array, mask: object) -> tuple[mx.array, list[mx.array]]:
    loss, gradients = value_and_grad(block, lambda: block(x, mask).square().mean())()
    return loss, list(dict(tree_flatten(gradients)).values())
