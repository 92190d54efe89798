"""Where each tensor lies in the messages that carry it.

Tensors are laid end to end and cut into *pieces*. A piece travels as one message, and each
rank holds one contiguous *shard* of it, so a gathered tensor is a view of the message.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import mlx.core as mx

from ..compat.scheduling import paced
from .partition import Partition

# The cap on a message, in elements: 32 MiB of float32.
PIECE_ELEMENTS = 2**23


def dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).removeprefix("mlx.core.")


@dataclass(frozen=True, eq=False)
class Tensor:
    """An array's name, shape and dtype, without its values. Each is equal only to itself."""

    name: str
    shape: tuple[int, ...]
    dtype: mx.Dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}{list(self.shape)}"


@dataclass(frozen=True)
class Segment:
    """`size` elements of a tensor, from `start`, that lie at `offset` in a piece or shard."""

    tensor: Tensor
    start: int
    size: int
    offset: int

    @property
    def end(self) -> int:
        return self.offset + self.size

    def within(self, flat: mx.array) -> mx.array:
        return flat[self.offset : self.end]

    def of(self, whole: mx.array) -> mx.array:
        """This segment's elements, flat, out of the whole tensor."""
        if self.size == whole.size:
            return whole.reshape(-1)
        # Take rows first: flattening a transposed matrix would copy all of it.
        row = whole.shape[-1] if whole.ndim > 1 and whole.size else 1
        first = self.start // row
        last = (self.start + self.size + row - 1) // row
        skip = self.start - first * row
        return whole.reshape(-1, row)[first:last].reshape(-1)[skip : skip + self.size]


@dataclass(frozen=True)
class Piece:
    """One message: segments of tensors, and padding that makes its shards aligned."""

    segments: tuple[Segment, ...]
    partition: Partition

    @property
    def size(self) -> int:
        return self.partition.padded(self.segments[-1].end)

    def shard_size(self, rank: int) -> int:
        return len(self.partition.span(self.size, rank))

    def held_by(self, rank: int) -> list[Segment]:
        """The parts of tensors in `rank`'s shard, with offsets into that shard."""
        span = self.partition.span(self.size, rank)
        held = []
        for segment in self.segments:
            low, high = max(segment.offset, span.start), min(segment.end, span.stop)
            if low < high:
                start = segment.start + low - segment.offset
                held.append(Segment(segment.tensor, start, high - low, low - span.start))
        return held

    def pack(
        self, wholes: Mapping[Tensor, mx.array], dtype: mx.Dtype, rank: int | None = None
    ) -> mx.array:
        """The flat piece, or `rank`'s shard of it. Padding and absent tensors are zeros."""
        segments = self.segments if rank is None else self.held_by(rank)
        size = self.size if rank is None else self.shard_size(rank)
        parts = []
        end = 0
        for segment in segments:
            if segment.tensor in wholes:
                if segment.offset > end:
                    parts.append(mx.zeros(segment.offset - end, dtype))
                parts.append(segment.of(wholes[segment.tensor]).astype(dtype))
                end = segment.end
        if size > end:
            parts.append(mx.zeros(size - end, dtype))
        return join(parts)

    def scale(self, shard: mx.array, factors: Mapping[Tensor, mx.array], rank: int) -> mx.array:
        """`rank`'s shard, each element times its own tensor's factor."""
        held = self.held_by(rank)
        if len(held) < 2:
            return shard * factors[(held or self.segments)[0].tensor]
        edges = [0, *(s.offset for s in held[1:]), shard.size]
        # Seen as rows that no two tensors share, the shard needs only one factor for each row.
        width = math.gcd(*edges)
        column = [
            mx.broadcast_to(factors[segment.tensor], ((end - start) // width, 1))
            for segment, start, end in zip(held, edges, edges[1:])
        ]
        return (shard.reshape(-1, width) * join(column)).reshape(-1)


class Layout:
    """Tensors packed into pieces. Only a tensor above the cap spans several."""

    def __init__(self, tensors: Sequence[Tensor], partition: Partition) -> None:
        self.tensors, self.partition = tuple(tensors), partition
        self.pieces = tuple(
            Piece(tuple(run), partition) for run in _runs(tensors, partition.alignment)
        )
        # For each tensor, its segments, each with the number of its piece.
        self.places: dict[Tensor, list[tuple[int, Segment]]] = {t: [] for t in tensors}
        for index, piece in enumerate(self.pieces):
            for segment in piece.segments:
                self.places[segment.tensor].append((index, segment))

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    def shard_size(self, rank: int) -> int:
        return sum(piece.shard_size(rank) for piece in self.pieces)

    def pack(
        self, wholes: Mapping[Tensor, mx.array], dtype: mx.Dtype, rank: int | None = None
    ) -> list[mx.array]:
        return [piece.pack(wholes, dtype, rank) for piece in self.pieces]

    def unpack(self, flats: Sequence[mx.array]) -> dict[Tensor, mx.array]:
        wholes = {}
        for tensor, places in self.places.items():
            parts = [segment.within(flats[index]) for index, segment in places]
            if len(parts) > 1:
                # Joined as rows: a dimension must stay below 2**31.
                row = math.gcd(*(part.size for part in parts))
                parts = [paced(join([part.reshape(-1, row) for part in parts]))]
            wholes[tensor] = parts[0].reshape(tensor.shape)
        return wholes


def join(parts: Sequence[mx.array]) -> mx.array:
    return parts[0] if len(parts) == 1 else mx.concatenate(list(parts))


def _runs(tensors: Sequence[Tensor], alignment: int) -> Iterator[list[Segment]]:
    """The segments of each piece."""
    run: list[Segment] = []
    for tensor in tensors:
        offset = -(-run[-1].end // alignment) * alignment if run else 0
        if run and offset + tensor.size > PIECE_ELEMENTS:
            yield run
            run = []
            offset = 0
        if tensor.size <= PIECE_ELEMENTS:
            run.append(Segment(tensor, 0, tensor.size, offset))
            continue
        row = tensor.shape[-1] if tensor.shape[-1] <= PIECE_ELEMENTS else 1
        stride = PIECE_ELEMENTS // row * row
        for start in range(0, tensor.size, stride):
            yield [Segment(tensor, start, min(stride, tensor.size - start), 0)]
    if run:
        yield run
