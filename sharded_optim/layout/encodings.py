"""The forms in which a shard is stored. The Store applies them; no one else sees the codes."""

from collections.abc import Sequence

import mlx.core as mx


class Encoding:
    """Stores the values as they are. A subclass stores them in fewer bytes."""

    def encode(self, values: mx.array) -> list[mx.array]:
        return [values]

    def decode(self, codes: Sequence[mx.array]) -> mx.array:
        return codes[0]

    def nbytes(self, elements: int, dtype: mx.Dtype) -> int:
        return elements * dtype.size
