"""The output of the frozen lower blocks for each sequence, kept on the disk for later epochs."""

import contextlib
import hashlib
import os
import zlib
from collections.abc import Sequence as Items
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from sharded_lm.compat.lower_blocks import output_of, skipping
from sharded_lm.head.batch import MicroBatch, through_together
from sharded_lm.rows.sequence import Sequence
from sharded_lm.training import display
from sharded_optim.integration import Cluster, Scratch, as_call_of, pass_cache_by


class _Entry(NamedTuple):
    start: int
    nbytes: int
    checksum: int


class LowerOutputs:
    """For one rank by itself, while `held` is open.

    The file has no name and ends with this object, so it can only hold this model's outputs. An
    entry is found by its tokens, and is computed again if its bytes have changed.
    """

    def __init__(
        self,
        model: Any,
        cluster: Cluster,
        blocks: int,
        folder: str | None,
        held: contextlib.ExitStack,
    ) -> None:
        self._model, self._cluster, self._last = model, cluster, model.layers[blocks - 1]
        held.enter_context(skipping(model.layers[:blocks]))
        scratch = Scratch(folder, cluster.rank)
        held.callback(scratch.remove)
        self._file = os.open(path := scratch.new_file(".outputs"), os.O_RDWR | os.O_CREAT, 0o600)
        held.callback(os.close, self._file)
        path.unlink()
        pass_cache_by(self._file)
        self._entries: dict[bytes, _Entry] = {}
        self._end, self._is_full = 0, False
        self._dtype, self._token_bytes = mx.float32, 0
        # The tokens whose outputs were read, and not computed.
        self.tokens_read = 0

    def added_to(self, batches: Items[MicroBatch], rows: Items[list[Sequence]]) -> list[MicroBatch]:
        """`rows` has each batch's sequences."""
        outputs = list(map(self._read, batches, rows))
        if missing := [index for index, output in enumerate(outputs) if output is None]:
            for index, output in zip(missing, self._computed([batches[i] for i in missing])):
                outputs[index] = output
                self._write(output, rows[index])
        return [batch._replace(lower=output) for batch, output in zip(batches, outputs)]

    def _computed(self, batches: list[MicroBatch]) -> list[mx.array]:
        def forward(inputs: mx.array) -> mx.array:
            return output_of(self._last, partial(self._model, inputs))

        model = self._model
        outputs: list[mx.array] = as_call_of(
            model, partial(through_together, model, batches, forward)
        )
        with self._cluster.naming_faults():
            mx.eval(outputs)
        return outputs

    def _read(self, batch: MicroBatch, sequences: list[Sequence]) -> mx.array | None:
        if not sequences or not all(_key(sequence) in self._entries for sequence in sequences):
            return None
        raw = np.zeros((*batch.inputs.shape, self._token_bytes), np.uint8)
        for row, sequence in zip(raw, sequences):
            entry = self._entries[_key(sequence)]
            own = row.reshape(-1)[: entry.nbytes].data
            with contextlib.suppress(OSError):
                os.preadv(self._file, [own], entry.start)
            if zlib.crc32(own) != entry.checksum:
                del self._entries[_key(sequence)]
                return None
        self.tokens_read += sum(map(len, sequences))
        return mx.array(raw).view(self._dtype)

    def _write(self, output: mx.array, sequences: list[Sequence]) -> None:
        if self._is_full:
            return
        self._dtype, self._token_bytes = output.dtype, output.shape[-1] * output.itemsize
        for row, sequence in zip(np.asarray(mx.contiguous(output).view(mx.uint8)), sequences):
            own = row[: len(sequence) - 1].reshape(-1).data
            try:
                if (key := _key(sequence)) not in self._entries:
                    os.pwrite(self._file, own, self._end)
                    self._entries[key] = _Entry(self._end, len(own), zlib.crc32(own))
                    self._end += len(own)
            except OSError as error:
                # The run's saves need the space more.
                self._entries, self._is_full = {}, True
                os.ftruncate(self._file, 0)
                display.say("note", f"frozen blocks' outputs are no longer kept: {error.strerror}")
                return


def _key(sequence: Sequence) -> bytes:
    return hashlib.blake2b(sequence.tokens.tobytes(), digest_size=16).digest()
