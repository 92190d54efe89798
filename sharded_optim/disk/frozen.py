"""The frozen weights of a model that is being trained, read from the disk for each use."""

from collections.abc import Mapping, Sequence

import mlx.core as mx
import numpy as np

from ..layout.pieces import Tensor
from .files import WeightsFile
from .locator import Locator, Place
from .reader import Reader
from .scratch import Scratch
from .spill import unreadable


class Frozen:
    """Knows each frozen weight's place, and keeps this rank in step with the others if one fails.

    Make it before the model's weights are evaluated, which closes their files. A weight can be
    read once it has been through `adopt`. If a file then changes, that is a `fault` for good, and
    reads give NaN until the ranks meet and raise it.
    """

    def __init__(self, scratch: Scratch, stream: mx.Stream, rank: int) -> None:
        self._scratch, self._stream, self._rank = scratch, stream, rank
        self._locator, self._reader = Locator(stream), Reader()
        self._locator.note_open_files()
        # By a weight's name.
        self._places: dict[str, Place] = {}
        self._files: set[WeightsFile] = set()
        self._fault: OSError | None = None

    def to_copy(self, weights: Sequence[Tensor]) -> int:
        """The bytes of those that cannot be in any file."""
        return sum(w.nbytes for w in weights if not self._locator.may_hold(w.dtype, w.nbytes))

    def adopt(self, weights: Mapping[Tensor, mx.array]) -> None:
        with self._scratch.guarded():
            places = self._locator.place(list(weights.values()), self._scratch.path)
            self._places.update(zip((weight.name for weight in weights), places))
        self._files = {part.file for place in self._places.values() for part in place.parts}

    def read(self, weights: Sequence[Tensor]) -> list[mx.array]:
        """A new lazy read of each."""
        if not self.fault():
            try:
                return [self._read_one(weight) for weight in weights]
            except (RuntimeError, ValueError, KeyError):
                self._fault = self.fault() or self._changed("the file of a frozen weight")
        return [unreadable(weight.shape, weight.dtype) for weight in weights]

    def rows(self, table: Tensor, indices: np.ndarray) -> mx.array:
        """`table[indices]`, read now."""
        rows, order = np.unique(indices % table.shape[0], return_inverse=True)
        if not self.fault():
            try:
                distinct = self._reader.rows(self._places[table.name], rows.tolist(), packed=True)
                return distinct[mx.array(order)]
            except OSError as error:
                self._fault = self.fault() or OSError(f"On rank {self._rank}, {error}")
        return unreadable((indices.size, *table.shape[1:]), table.dtype)

    def fault(self) -> OSError | None:
        if self._fault is None:
            for file in self._files:
                if file.has_changed():
                    self._fault = self._changed(file.path)
        return self._fault

    def _read_one(self, weight: Tensor) -> mx.array:
        ((file, name),) = self._places[weight.name].parts
        with mx.stream(self._stream):
            return file.read(name).reshape(weight.shape)

    def _changed(self, what: str) -> OSError:
        return OSError(
            f"On rank {self._rank}, {what} changed while frozen weights were being read from it. "
            "Put the model's files back as they were, and resume from the last checkpoint."
        )
