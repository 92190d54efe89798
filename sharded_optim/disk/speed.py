"""How fast the disk under a folder is, with the system's cache kept out of it."""

import fcntl
import os
import sys
import time
from typing import NamedTuple

from .scratch import Scratch

_BLOCK, _BLOCKS = 2**23, 32


class DiskSpeed(NamedTuple):
    """Bytes a second."""

    read: float
    write: float


def measure_disk(folder: str | os.PathLike[str] | None, rank: int = 0) -> DiskSpeed:
    scratch, block = Scratch(folder, rank), bytearray(os.urandom(_BLOCK))
    times = [time.perf_counter()]
    with scratch.guarded(), open(scratch.new_file(".test"), "w+b", buffering=0) as file:
        if sys.platform == "darwin":
            fcntl.fcntl(file, fcntl.F_NOCACHE, 1)
        for _ in range(_BLOCKS):
            file.write(block)
        os.fsync(file.fileno())
        if sys.platform == "linux":
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        times.append(time.perf_counter())
        file.seek(0)
        while file.readinto(block):
            pass
        times.append(time.perf_counter())
    scratch.remove()
    if scratch.fault:
        raise scratch.fault
    return DiskSpeed(*(_BLOCK * _BLOCKS / (times[i + 1] - times[i]) for i in (1, 0)))
