"""How fast the disk under a folder is, with the system's cache kept out of it."""

import os
import time
from typing import NamedTuple

from .scratch import Scratch
from .system import drop_from_cache, pass_cache_by

_BLOCK_BYTES = 2**23
_BLOCKS = 32


class DiskSpeed(NamedTuple):
    """Bytes a second."""

    read: float
    write: float


def measure_disk(
    folder: str | os.PathLike[str] | None, rank: int = 0, blocks: int = _BLOCKS
) -> DiskSpeed:
    scratch = Scratch(folder, rank)
    block = bytearray(os.urandom(_BLOCK_BYTES))
    began = time.perf_counter()
    with scratch.guarded(), open(scratch.new_file(".test"), "w+b", buffering=0) as file:
        pass_cache_by(file.fileno())
        for _ in range(blocks):
            file.write(block)
        os.fsync(file.fileno())
        drop_from_cache(file.fileno())
        written = time.perf_counter()
        file.seek(0)
        while file.readinto(block):
            pass
        read = time.perf_counter()
    scratch.remove()
    if scratch.fault:
        raise scratch.fault
    nbytes = _BLOCK_BYTES * blocks
    return DiskSpeed(read=nbytes / (read - written), write=nbytes / (written - began))
