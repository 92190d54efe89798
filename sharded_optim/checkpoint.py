"""The whole training state on disk, whatever the ranks and stage. See docs/checkpoints.md."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import mlx.core as mx
import numpy as np

from .layout import Layout, Piece, Sharded, Tensor
from .moments import Moments, state_places
from .plan import Bucket
from .progress import track
from .status import Status
from .store import Store
from .tensorfile import Entry, header_of, partial_of, publish, write, write_text, writing

FORMAT = "sharded-optim checkpoint"
VERSION = 1
MANIFEST = "checkpoint.json"
# The limit on the manifest and on the tensor file's header. A 70B model's are under 1 MB.
MAX_JSON_BYTES = 2**26
_READ_BYTES = 2**24
_SAVING, _LOADING = "saving a checkpoint", "loading a checkpoint"

Place = tuple[str, mx.array, Callable[[mx.array], None]]


class CheckpointError(ValueError):
    """A checkpoint is damaged, or is not for this model and optimizer. Nothing was changed."""


def _digest(manifest: dict[str, Any]) -> str:
    rest = {key: value for key, value in manifest.items() if key != "manifest_sha256"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def _parse(path: Path, text: bytes) -> dict[str, Any]:
    try:
        value = json.loads(text) if len(text) <= MAX_JSON_BYTES else None
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise _damaged(path, f"it does not hold a JSON object of at most {MAX_JSON_BYTES} bytes")
    return value


def _damaged(path: Path, how: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {how}. Load another checkpoint.")


def _open(path: Path) -> BinaryIO:
    try:
        return open(path, "rb")
    except OSError as error:
        raise CheckpointError(
            f"Rank 0 cannot read {path}: {error.strerror}. Give the folder of a whole checkpoint."
        ) from None


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    with _open(path) as file:
        manifest = _parse(path, file.read(MAX_JSON_BYTES + 1))
    version = manifest.get("version")
    if manifest.get("format") != FORMAT or type(version) is not int:
        raise _damaged(path, f"it is not a {FORMAT}")
    if version > VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade sharded-optim."
        )
    if manifest.get("manifest_sha256") != _digest(manifest):
        raise _damaged(path, "its checksum does not match")
    return manifest


class Checkpoints:
    def __init__(self, store: Store, moments: Moments, status: Status) -> None:
        self.store, self.moments, self.status = store, moments, status
        self.cluster, self.comm = store.cluster, store.comm

    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self._entries())

    def save(self, folder: Path, extra: Any) -> None:
        cluster, mine = self.cluster, self.cluster.rank == 0
        with cluster.together(_SAVING):
            json.dumps(extra)
            exists = mine and folder.is_dir()
            scratch = partial_of(folder / "next" if exists else folder)
            if mine:
                shutil.rmtree(scratch, ignore_errors=True)
        try:
            digest = write(cluster, [scratch / "state"], self._entries(), _SAVING)
            with cluster.together(_SAVING), writing(folder):
                if mine:
                    self._finish(scratch, folder, exists, digest, extra)
        finally:
            if mine:
                shutil.rmtree(scratch, ignore_errors=True)

    def load(self, folder: Path) -> Any:
        """Verify everything, then replace the state a piece at a time. Returns what `save` took."""
        cluster, entries = self.cluster, self._entries()
        manifest = self._on_rank_zero(lambda: read_manifest(folder))
        path = folder / Path(manifest["tensors"]["file"]).name
        self._check_identity(folder / MANIFEST, manifest)
        self._verify(path, manifest["tensors"])
        start, header = self._on_rank_zero(lambda: _read_header(path))
        _check_tensors(path, header, header_of(entries))
        offsets = {e.tensor: start + header[e.name]["data_offsets"][0] for e in entries}
        sources = list({id(entry.source): entry.source for entry in entries}.values())
        buckets = {id(bucket.layout): bucket for bucket in self.store.plan.buckets}
        setters = {name: setter for name, _, setter in self._whole_places()}
        dtypes = {id(entry.source): entry.dtype for entry in entries}
        del entries
        for _ in track("load", range(len(sources))):
            source = sources.pop(0)
            bucket = buckets.get(id(source.layout))
            for index, piece in enumerate(source.layout.pieces):
                with cluster.together(_LOADING):
                    raw = np.zeros(piece.size * dtypes[id(source)].size, np.uint8)
                    if cluster.rank == 0:
                        _read_piece(path, piece, offsets, raw)
                flat = self.comm.broadcast(mx.array(raw)).view(dtypes[id(source)])
                source.shards[index] = piece.shard_of(flat, cluster.rank % piece.ranks)
                mx.eval(source.shards[index])
                del flat, raw
            if bucket:
                self.store.assign(bucket, source.shards)
                mx.eval(self.comm.tail, self.store.kept.get(bucket), [*bucket.weights().values()])
                self.comm.schedule = 0
            elif (tensor := source.layout.tensors[0]).name in setters:
                value = source.layout.unpack(source.shards)[tensor]
                mx.eval(value)
                setters[tensor.name](value)
        self.status.reported = self.status.state["skipped"].item()
        return manifest["extra"]

    def _whole_places(self) -> Iterator[Place]:
        """The small arrays that every rank holds whole. Rank 0's are saved."""
        for index, optimizer in enumerate(self.moments.optimizers):
            for name, container, key, value in state_places(optimizer):
                yield f"optimizer/{index}/{name}", value, _setter(container, key)
        for key in ("grad_norm", "loss_scale", "good_in_a_row", "skipped", "skipped_in_a_row"):
            yield f"status/{key}", self.status.state[key], _setter(self.status.state, key)

    def _buffers(self) -> list[Bucket]:
        """Frozen vectors, among them statistics that a forward pass changes."""
        return [b for b in self.store.plan.buckets if not b.rule and len(b.params[0].shape) < 2]

    def _entries(self) -> list[Entry]:
        entries = []
        for bucket in self.store.plan.trainable:
            masters = Sharded(bucket.layout, self.store.masters(bucket))
            entries += [
                Entry(f"master/{p.name}", p, bucket.master_dtype, masters) for p in bucket.params
            ]
        for bucket in self._buffers():
            source = Sharded(bucket.layout, self.store.masters(bucket))
            entries += [Entry(f"buffer/{p.name}", p, p.dtype, source) for p in bucket.params]
        for sharded in self.moments:
            entries += [
                Entry(f"state/{t.name}", t, t.dtype, sharded) for t in sharded.layout.tensors
            ]
        for name, value, _ in self._whole_places():
            tensor = Tensor(name, tuple(value.shape), value.dtype)
            layout = Layout([tensor], 1)
            source = Sharded(layout, layout.pack({tensor: value}, value.dtype))
            entries.append(Entry(name, tensor, value.dtype, source))
        return entries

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

    def _finish(self, scratch: Path, folder: Path, exists: bool, digest: str, extra: Any) -> None:
        name = f"state-{digest[:12]}.safetensors"
        tensors = {"file": name, "bytes": (scratch / "state").stat().st_size, "sha256": digest}
        manifest = {"format": FORMAT, "version": VERSION, "tensors": tensors}
        manifest = json.loads(json.dumps(manifest | self._identity() | {"extra": extra}))
        manifest["manifest_sha256"] = _digest(manifest)
        # Over an earlier checkpoint, the manifest's rename is the moment of change.
        home = folder if exists else scratch
        publish(scratch / "state", home / name)
        write_text(home / MANIFEST, json.dumps(manifest, indent=1) + "\n")
        if not exists:
            publish(scratch, folder)
        for old in folder.glob(f"state-{'[0-9a-f]' * 12}.safetensors"):
            if old.name != name:
                old.unlink()

    def _on_rank_zero(self, read: Callable[[], Any]) -> Any:
        """`read()`'s result, or its CheckpointError, on every rank."""
        value = failure = None
        if self.cluster.rank == 0:
            try:
                value = read()
            except (CheckpointError, OSError) as error:
                failure = str(error)
        value, failure = self.cluster.share(_LOADING, [value, failure])[0]
        if failure:
            raise CheckpointError(failure)
        return value

    def _check_identity(self, path: Path, manifest: dict[str, Any]) -> None:
        kinds = {"optimizers": "optimizer", "frozen_crc32": "checksum of the frozen weight"}
        for table, ours in self._identity().items():
            for name in ours | manifest[table]:
                there, here = manifest[table].get(name, "none"), ours.get(name, "none")
                if there != here:
                    raise _foreign(path, f"the {kinds[table]} for {name}", there, here)

    def _verify(self, path: Path, expected: dict[str, Any]) -> None:
        digest = hashlib.sha256()

        def check(offset: int) -> None:
            with _open(path) as file:
                if (size := file.seek(0, 2)) != expected["bytes"]:
                    raise _damaged(path, f"it has {size} bytes, not {expected['bytes']}")
                file.seek(offset)
                digest.update(file.read(_READ_BYTES))
            if offset + _READ_BYTES >= size and digest.hexdigest() != expected["sha256"]:
                raise _damaged(path, "its checksum does not match")

        # In parts, so that the other ranks see progress.
        for offset in range(0, expected["bytes"], _READ_BYTES):
            self._on_rank_zero(lambda: check(offset))  # noqa: B023


def _setter(container: Any, key: Any) -> Callable[[mx.array], None]:
    return lambda value: container.__setitem__(key, value)


def _foreign(path: Path, what: str, there: object, here: object) -> CheckpointError:
    return CheckpointError(
        f"{path} is for another model or optimizer: {what} is {there} there and {here} here. Use "
        "the model, trainable parameters, optimizer and master_dtype that it was saved with."
    )


def _read_header(path: Path) -> tuple[int, dict[str, Any]]:
    with _open(path) as file:
        length = min(int.from_bytes(file.read(8), "little"), MAX_JSON_BYTES + 1)
        header = _parse(path, file.read(length))
    header.pop("__metadata__", None)
    return 8 + length, header


def _check_tensors(path: Path, theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    for name in ours | theirs:
        there, here = (
            f"{table[name]['dtype']}{table[name]['shape']}" if name in table else "absent"
            for table in (theirs, ours)
        )
        if there != here:
            raise _foreign(path, name, there, here)


def _read_piece(path: Path, piece: Piece, offsets: dict[Tensor, int], raw: np.ndarray) -> None:
    width = raw.size // piece.size
    with _open(path) as file:
        for segment in piece.segments:
            file.seek(offsets[segment.tensor] + segment.start * width)
            data = np.frombuffer(file.read(segment.size * width), np.uint8)
            raw[segment.offset * width : segment.end * width] = data
