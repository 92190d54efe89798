"""`checkpoint.json`, which names a checkpoint's tensor file and vouches for every byte."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ..errors import CheckpointError

NAME = "checkpoint.json"
FORMAT = "sharded-optim checkpoint"
VERSION = 1
# The limit on the manifest and on the tensor file's header.
MAX_JSON_BYTES = 2**26
# Stands in the place of the manifest's own checksum while that is computed.
_BLANK = "0" * 64


def damaged(path: Path, how: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {how}. Load another checkpoint.")


@contextlib.contextmanager
def open_part(path: Path) -> Iterator[BinaryIO]:
    try:
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise CheckpointError(
            f"Rank 0 cannot read {path}: {error.strerror}. Give the folder of a whole checkpoint."
        ) from None


def parse(path: Path, text: bytes) -> dict[str, Any]:
    value = None
    if len(text) <= MAX_JSON_BYTES:
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(text)
    if not isinstance(value, dict):
        raise damaged(path, f"it does not hold a JSON object of at most {MAX_JSON_BYTES} bytes")
    return value


def text_of(fields: dict[str, Any]) -> str:
    head = {"format": FORMAT, "version": VERSION, "manifest_sha256": _BLANK}
    text = json.dumps(head | fields, indent=1) + "\n"
    if len(text) > MAX_JSON_BYTES:
        raise ValueError(
            f"{NAME} would take {len(text)} bytes, and the limit is {MAX_JSON_BYTES}. Pass a "
            "smaller `extra`, and keep large values in a file of your own."
        )
    return text.replace(_BLANK, hashlib.sha256(text.encode()).hexdigest(), 1)


def read(path: Path) -> dict[str, Any]:
    with open_part(path) as file:
        text = file.read(MAX_JSON_BYTES + 1)
    fields = parse(path, text)
    version, claimed = fields.get("version"), fields.get("manifest_sha256")
    if fields.get("format") != FORMAT or type(version) is not int:
        raise damaged(path, f"it is not a {FORMAT}")
    if version > VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade sharded-optim."
        )
    blanked = text.replace(str(claimed).encode(errors="replace"), _BLANK.encode(), 1)
    if claimed != hashlib.sha256(blanked).hexdigest():
        raise damaged(path, "its checksum does not match")
    match fields:
        case {
            "tensors": {"file": str(name), "bytes": int(size), "sha256": str()},
            "optimizers": dict(),
            "frozen_crc32": dict(),
            "extra": _,
        } if size > 0 and name == Path(name).name and name.isprintable():
            return fields
    raise damaged(path, "a field is missing or not valid")
