"""Reading where each tensor lies in a safetensors file. MLX's loader does not tell."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from .manifest import MAX_JSON_BYTES, damaged, parse

# A file begins with the length of its JSON, in this many bytes.
_LENGTH_BYTES = 8


class Header(NamedTuple):
    nbytes: int
    # By name: each tensor's `dtype` and `shape`, its `start` in the file, and its `nbytes`.
    tensors: dict[str, Any]


def read_header(path: Path, descriptor: int) -> Header:
    """Of the open file `descriptor`. `path` is only for the error, which is a ValueError."""
    claimed = int.from_bytes(os.pread(descriptor, _LENGTH_BYTES, 0), "little")
    length = min(claimed, MAX_JSON_BYTES + 1)
    tensors = parse(path, os.pread(descriptor, length, _LENGTH_BYTES))
    tensors.pop("__metadata__", None)
    nbytes = _LENGTH_BYTES + length
    data_bytes = os.fstat(descriptor).st_size - nbytes
    for name, tensor in tensors.items():
        match tensor:
            case {"dtype": _, "shape": _, "data_offsets": [int(first), int(last)]}:
                if 0 <= first <= last <= data_bytes:
                    tensor.update(start=nbytes + first, nbytes=last - first)
                    continue
        raise damaged(path, f"its header does not say where {name} is")
    return Header(nbytes, tensors)
