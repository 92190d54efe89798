"""From a played graph of a few blocks to the peak of the whole model's step."""

import math
from dataclasses import dataclass, replace

from ..compat.graph import Graph, Operation, Value
from .blocks import Blocks
from .lifetimes import Buffer, Lifetimes
from .order import ancestors


@dataclass(frozen=True)
class Peak:
    """The step's peak, and the most that three kinds of arrays take, each at its own time."""

    total: int
    activations: int  # Those that forward makes, other than the two below.
    logits: int
    attention: int


@dataclass(frozen=True)
class Peaks:
    """The `traced` peak, and how it grows with each micro-batch more in a fold."""

    traced: Peak
    # The most while the activations are held, which is where the growth shows.
    early: int
    growth: int

    def with_more(self, micro_batches: int) -> Peak:
        more, traced = micro_batches * self.growth, self.traced
        total = max(traced.total, self.early + more)
        return replace(traced, total=total, activations=traced.activations + more)


class PeakReader:
    """`shape` is that of a micro-batch's inputs, and the step had `micro_batches` of them."""

    def __init__(
        self,
        graph: Graph,
        played: Lifetimes,
        blocks: Blocks,
        shape: tuple[int, ...],
        micro_batches: int,
    ) -> None:
        self._graph, self._played, self._blocks = graph, played, blocks
        self._shape, self._micro_batches = shape, micro_batches

    def peaks(self, loss: Value, before: int, gradients: int) -> Peaks:
        """So many bytes are held `before` the step, and by the skipped blocks' `gradients`."""
        played = self._played
        saved, turn = self._saved_by_skipped(played.buffers)
        # Backward frees the skipped blocks' activations as it makes their gradients.
        growth = played.growth(played.buffers)
        early = before + max(growth[: turn + 1 if saved else None]) + saved
        late = before + max(growth[turn:]) + gradients
        sizes = (
            max(played.growth(replace(b, freed=max(b.born, b.last_read)) for b in kind))
            + self._saved_by_skipped(kind)[0]
            for kind in self._by_kind(ancestors(loss.producer) if loss.producer else set())
        )
        return Peaks(Peak(max(early, late), *sizes), early, self._for_each_micro_batch())

    def _by_kind(self, forward: set[Operation]) -> tuple[list[Buffer], ...]:
        activations, logits, attention = list[Buffer](), list[Buffer](), list[Buffer]()
        for buffer in (buffer for buffer in self._played.buffers if buffer.from_source):
            if buffer.shape[-1:] == (self._blocks.vocabulary,):
                logits.append(buffer)
            elif _is_of_attention(buffer, self._shape[1]):
                attention.append(buffer)
            elif buffer.maker in forward:
                activations.append(buffer)
        return activations, logits, attention

    def _for_each_micro_batch(self) -> int:
        """The bytes of its hidden states that are held while the head is computed."""
        tokens = math.prod(self._shape)
        own = [
            b for b in self._played.buffers if b.from_source and math.prod(b.shape[:-1]) == tokens
        ]
        logits = (b for b in self._played.buffers if b.shape[-1:] == (self._blocks.vocabulary,))
        then = max((buffer.born for buffer in logits if len(buffer.shape) > 2), default=0)
        held = [buffer.nbytes for buffer in own if buffer.born < then < buffer.last_read]
        # Their gradients are made in chunks, which have other shapes.
        gradients = max(held, default=0)
        return (sum(held) + self._saved_by_skipped(own)[0]) // self._micro_batches + gradients

    def _saved_by_skipped(self, among: list[Buffer]) -> tuple[int, int]:
        """What the skipped blocks would save for backward, and when half of that would be freed."""
        saved: list[tuple[float, int]] = []
        for sample in self._blocks.samples:
            tags = (sample.marks.start, sample.marks.end, self._blocks.last_marks.end)
            start, end, last = (self._played.first_use[self._graph.value(tag)] for tag in tags)
            own = (b for b in among if start < b.born < end and b.last_read > last)
            saved += [(buffer.freed, buffer.nbytes * sample.skipped) for buffer in own]
        total = left = sum(nbytes for _, nbytes in saved)
        for freed, nbytes in sorted(saved):
            if 2 * (left := left - nbytes) <= total:
                return total, int(min(freed, self._played.now))
        return 0, 0


def _is_of_attention(buffer: Buffer, tokens: int) -> bool:
    """Whether it holds scores: all or a chunk of them, or a fused kernel's block and sums."""
    if buffer.is_scratch and buffer.maker:
        return buffer.maker.name.startswith("ScaledDotProductAttention")
    return len(buffer.shape) > 3 and buffer.shape[-1] == tokens
