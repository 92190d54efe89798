"""How fast the disk under a folder is, with the system's cache kept out of it."""

import fcntl
import os
import sys
import time
from typing import NamedTuple

from .scratch import Scratch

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
        if sys.platform == "darwin":
            fcntl.fcntl(file, fcntl.F_NOCACHE, 1)
        for _ in range(blocks):
            file.write(block)
        os.fsync(file.fileno())
        if sys.platform == "linux":
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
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
