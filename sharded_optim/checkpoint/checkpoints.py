"""The whole training state on disk, whatever the ranks and stage. See docs/checkpoints.md."""

import errno
import hashlib
import operator
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from ..errors import CheckpointError
from ..layout.partition import Partition
from ..layout.pieces import Layout, Piece, Tensor
from ..plan.buckets import MASTER, Bucket, Kind
from ..state.integrity import Harm
from ..state.progress import track
from ..state.status import Status
from ..state.store import Store
from ..update.moments import Moments, unsharded_state
from . import manifest
from .files import partial_of, publish, tidying, write_text, writing
from .header import read_header
from .manifest import damaged, open_part
from .tensorfile import Entry, header_of, write

_READ_BYTES = 2**24
_SAVING, _LOADING = "saving a checkpoint", "loading a checkpoint"
_STATUS = ("grad_norm", "skipped", "skipped_in_a_row")
# Only some stages and dtypes scale the loss, so these pass only between two runs that both do.
_SCALING = ("loss_scale", "good_in_a_row")


@dataclass(frozen=True)
class _Part:
    """Tensors that share a layout, and how this rank takes in new shards of them."""

    entries: list[Entry]
    take: Callable[[Iterator[mx.array]], Any]  # Returns the arrays that are then to be evaluated.


class Checkpoints:
    """Saves and loads all the training state of one plan. It keeps nothing between calls.

    Every method that touches a file is for all ranks, though only rank 0 reads or writes it.
    """

    def __init__(self, store: Store, moments: Moments, status: Status) -> None:
        self.store, self.moments, self.status = store, moments, status
        self.cluster, self.comm = store.cluster, store.comm

    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in _entries(self._parts()))

    def weight_entries(self) -> list[Entry]:
        """The trainable weights under all their names, in the model's dtypes."""
        return [
            Entry(name, p, p.dtype, bucket.layout, partial(self.store.read, bucket, MASTER))
            for bucket in self.store.plan.trainable
            for p in bucket.params
            for name in p.names
        ]

    def save(self, folder: Path, extra: Any) -> None:
        cluster = self.cluster
        writes = cluster.rank == 0
        self.comm.transport.before_save()
        with cluster.together(_SAVING), writing(folder):
            # Over an earlier checkpoint, the manifest's rename is the moment of change.
            in_place = writes and folder.is_dir()
            scratch = partial_of(folder / "next" if in_place else folder)
            if writes:
                manifest.text_of({"extra": extra})  # Refuses a bad `extra` before the long write.
                if folder.exists() and not in_place:
                    raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
                shutil.rmtree(scratch, ignore_errors=True)
                scratch.mkdir(parents=True)
        try:
            digest = write(cluster, [scratch / "state"], _entries(self._parts()), _SAVING)
            with cluster.together(_SAVING), writing(folder):
                if writes:
                    self._seal(scratch / "state", folder if in_place else scratch, digest, extra)
                    if not in_place:
                        publish(scratch, folder)
        finally:
            if writes:
                shutil.rmtree(scratch, ignore_errors=True)

    def load(self, folder: Path) -> Any:
        """Verify everything, then replace the state a piece at a time. Returns what `save` took."""
        fields = self._on_rank_zero(partial(manifest.read, folder / manifest.NAME))
        path = folder / fields["tensors"]["file"]
        self._check_identity(folder / manifest.NAME, fields)
        self._verify(path, fields["tensors"])
        header = self._on_rank_zero(partial(_tensors_in, path))
        parts = self._parts(scaling=f"status/{_SCALING[0]}" in header)
        if not self.status.scales_loss:
            header = {k: v for k, v in header.items() if k.removeprefix("status/") not in _SCALING}
        _check_tensors(path, header, header_of(_entries(parts)))
        with self.status.integrity.changing(_LOADING, Harm.STATE):
            for _ in track("load", range(len(parts))):
                # A part may hold the array that it replaces, so each is dropped once it is loaded.
                part = parts.pop(0)
                stored = part.take(self._read_shards(part.entries, path, header))
                self.comm.chain.evaluate(stored, self.comm.chain.tail)
        self.status.integrity.mend(Harm.STATE)
        self.status.reported = self.status.state["skipped"].item()
        return fields["extra"]

    def _parts(self, scaling: bool = True) -> list[_Part]:
        """All that a checkpoint holds."""
        buckets = self.store.plan.buckets
        parts = [self._sharded("master", bucket, MASTER) for bucket in buckets if bucket.rule]

        # Frozen vectors, among them statistics that a forward pass changes.
        buffers = [b for b in buckets if not b.rule and len(b.params[0].shape) < 2]
        parts += [self._sharded("buffer", bucket, MASTER) for bucket in buffers if bucket.proxied]
        resident = [param for bucket in buffers if not bucket.proxied for param in bucket.params]
        for param in resident:
            value = param.read().astype(param.dtype)
            parts.append(_whole(f"buffer/{param.name}", value, param.write))

        for bucket, kinds in self.store.moments.items():
            parts += [self._sharded("state", bucket, kind) for kind in kinds]
        parts += self._unsharded_state()

        state = self.status.state
        keys = list(_STATUS)
        if scaling and self.status.scales_loss:
            keys += _SCALING
        for key in keys:
            parts.append(_whole(f"status/{key}", state[key], partial(operator.setitem, state, key)))
        return parts

    def _sharded(self, prefix: str, bucket: Bucket, kind: Kind) -> _Part:
        layout = self.store.layout(bucket, kind)
        read = partial(self.store.read, bucket, kind)
        dtype = bucket.master_dtype if kind == MASTER else layout.tensors[0].dtype
        entries = [Entry(f"{prefix}/{t.name}", t, dtype, layout, read) for t in layout.tensors]

        def take(shards: Iterator[mx.array]) -> Any:
            if not self.store.holds(bucket, kind):
                return self.store.sources[bucket].renew(list(shards))
            for piece, shard in enumerate(shards):
                mx.eval(self.store.write(bucket, kind, piece, shard))
            return self.store.sources[bucket].renew() if kind == MASTER else []

        return _Part(entries, take)

    def _unsharded_state(self) -> Iterator[_Part]:
        params = {param.name for param in self.store.plan.params}
        for index, optimizer in enumerate(self.moments.optimizers):
            for path, container, key, value in unsharded_state(optimizer):
                # A parameter's state has one name, whether or not we can shard it.
                owner = path.rpartition(".")[0]
                name = f"state/{owner}/{key}" if owner in params else f"optimizer/{index}/{path}"
                yield _whole(name, value, partial(operator.setitem, container, key))

    def _identity(self) -> dict[str, dict[str, Any]]:
        plan = self.store.plan
        rules = ((p, b.rule) for b in plan.buckets for p in b.params)
        return {
            "optimizers": {p.name: type(rule.optimizer).__name__ for p, rule in rules if rule},
            "frozen_crc32": {
                p.name: self.store.checksums[p]
                for p in plan.params
                if not p.trainable and len(p.shape) > 1
            },
        }

    def _seal(self, state: Path, home: Path, digest: str, extra: Any) -> None:
        name = f"state-{digest[:12]}.safetensors"
        tensors = {"file": name, "bytes": state.stat().st_size, "sha256": digest}
        text = manifest.text_of({"tensors": tensors} | self._identity() | {"extra": extra})
        publish(state, home / name)
        write_text(home / manifest.NAME, text)
        for old in home.glob(f"state-{'[0-9a-f]' * 12}.safetensors"):
            if old.name != name:
                with tidying(old):
                    old.unlink()

    def _on_rank_zero(self, read: Callable[[], Any]) -> Any:
        """`read()`'s result, or its CheckpointError, on every rank."""
        value = failure = None
        if self.cluster.rank == 0:
            try:
                value = read()
            except CheckpointError as error:
                failure = str(error)
        value, failure = self.cluster.share(_LOADING, [value, failure])[0]
        if failure:
            raise CheckpointError(failure)
        return value

    def _check_identity(self, path: Path, fields: dict[str, Any]) -> None:
        kinds = {"optimizers": "the optimizer of", "frozen_crc32": "the checksum of the frozen"}
        for table, ours in self._identity().items():
            theirs = fields[table]
            for name in ours | theirs:
                there, here = theirs.get(name, "none"), ours.get(name, "none")
                if there != here:
                    raise _foreign(path, f"{kinds[table]} {name}", there, here)

    def _verify(self, path: Path, expected: dict[str, Any]) -> None:
        digest = hashlib.sha256()

        def check(offset: int) -> None:
            with open_part(path) as file:
                size = file.seek(0, os.SEEK_END)
                if size != expected["bytes"]:
                    raise damaged(path, f"it has {size} bytes, not {expected['bytes']}")
                file.seek(offset)
                digest.update(file.read(_READ_BYTES))
            if offset + _READ_BYTES >= size and digest.hexdigest() != expected["sha256"]:
                raise damaged(path, "its checksum does not match")

        # A little at a time, so that the other ranks see progress.
        for offset in track("check", range(0, expected["bytes"], _READ_BYTES)):
            self._on_rank_zero(partial(check, offset))

    def _read_shards(
        self, entries: list[Entry], path: Path, header: dict[str, Any]
    ) -> Iterator[mx.array]:
        layout, dtype = entries[0].layout, entries[0].dtype
        starts = {entry.tensor: header[entry.name]["start"] for entry in entries}
        for piece in layout.pieces:
            flat = mx.zeros(piece.size * dtype.size, mx.uint8)
            with self.cluster.together(_LOADING):
                if self.cluster.rank == 0:
                    flat = _read_piece(path, piece, starts, dtype.size)
            flat = self.comm.broadcast(flat)
            mx.eval(flat)  # By itself, or the GPU that cuts out the shard would wait for the link.
            rank = self.comm.rank % layout.partition.ranks
            flat = mx.contiguous(layout.partition.shard(flat.view(dtype), rank))
            mx.eval(flat)
            yield flat


def _entries(parts: Sequence[_Part]) -> list[Entry]:
    return [entry for part in parts for entry in part.entries]


def _whole(name: str, value: mx.array, put: Callable[[mx.array], None]) -> _Part:
    """An array that every rank holds whole. Rank 0's is saved."""
    tensor = Tensor(name, tuple(value.shape), value.dtype)
    layout = Layout([tensor], Partition(1))

    def take(shards: Iterator[mx.array]) -> mx.array:
        new = layout.unpack(list(shards))[tensor]
        put(new)
        return new

    read = layout.pack({tensor: value}, tensor.dtype).__getitem__
    return _Part([Entry(name, tensor, tensor.dtype, layout, read)], take)


def _foreign(path: Path, what: str, there: object, here: object) -> CheckpointError:
    return CheckpointError(
        f"{path} is for another model or optimizer: {what} is {there} there and {here} here. Use "
        "the model, trainable parameters, optimizer and master_dtype that it was saved with."
    )


def _tensors_in(path: Path) -> dict[str, Any]:
    with open_part(path) as file:
        return read_header(path, file.fileno()).tensors


def _describe(name: str, header: dict[str, Any]) -> str:
    if name not in header:
        return "absent"
    return f"{header[name]['dtype']}{header[name]['shape']}"


def _check_tensors(path: Path, theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    for name in ours | theirs:
        there, here = _describe(name, theirs), _describe(name, ours)
        if there != here:
            raise _foreign(path, name, there, here)
        first, last = ours[name]["data_offsets"]
        if theirs[name]["nbytes"] != last - first:
            raise damaged(path, f"{name} has {theirs[name]['nbytes']} bytes, not {last - first}")


def _read_piece(path: Path, piece: Piece, starts: dict[Tensor, int], width: int) -> mx.array:
    raw = np.zeros(piece.size * width, np.uint8)
    # Some state has changed by now, so a failure here must not pass for a CheckpointError.
    with open(path, "rb") as file:
        for segment in piece.segments:
            file.seek(starts[segment.tensor] + segment.start * width)
            room = raw[segment.offset * width : segment.end * width]
            if file.readinto(room.data) != room.size:
                raise OSError(f"{path} was cut short while it was being loaded.")
    return mx.array(raw)
