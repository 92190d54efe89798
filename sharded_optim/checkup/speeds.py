"""Timing this machine in a child process, so that it adds nothing to the caller's peak."""

import contextlib
import json
import os
import subprocess
import sys
from dataclasses import asdict, replace

import mlx.core as mx

from ..disk.speed import measure_disk
from ..simulate.speeds import Speeds, measure_speeds

_BLOCKS_OF_DISK = 8
_LONGEST_SECONDS = 60
# A GPU would otherwise queue and cache over a gigabyte of our kernels' results.
_MOST_BYTES = 2**30


def speeds_here(
    offload_dir: str | None, with_disk: bool, budget: int | None, float16: bool
) -> Speeds | None:
    """None if that fails."""
    # Without -P the child would import the user's own files, such as a tokenize.py, from here.
    question = json.dumps([offload_dir, with_disk, budget, float16])
    # The limit on memory does not hold within one command buffer.
    short = {"MLX_MAX_MB_PER_BUFFER": "4"} if budget and budget < _MOST_BYTES else {}
    try:
        output = subprocess.check_output(
            [sys.executable, "-P", "-m", __name__, question],
            env=os.environ | short,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_LONGEST_SECONDS,
        )
    except subprocess.SubprocessError:
        return None
    return Speeds(**json.loads(output.splitlines()[-1]))


def _measure(offload_dir: str | None, with_disk: bool, budget: int | None, float16: bool) -> Speeds:
    room = min(_MOST_BYTES, budget // 4) if budget else _MOST_BYTES
    mx.set_memory_limit(room)
    speeds = measure_speeds(mx.float16 if float16 else mx.bfloat16, room)
    if with_disk:
        with contextlib.suppress(OSError):  # A run that needs this folder says what is wrong.
            disk = measure_disk(offload_dir, blocks=_BLOCKS_OF_DISK)
            speeds = replace(speeds, read=disk.read, write=disk.write)
    return speeds


if __name__ == "__main__":
    print(json.dumps(asdict(_measure(*json.loads(sys.argv[1])))))
