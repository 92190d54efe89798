"""Speeds: this machine's as they are measured, and those of links and Macs that are not at hand."""

import contextlib
import functools
import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from sharded_lm.compat.hub import NetworkError, folder_of
from sharded_lm.inputs import values
from sharded_lm.inputs.values import expected, word
from sharded_optim.integration import Speeds, measure_disk, measure_speeds, sizes

# Bytes a second, at the link's nominal rate. Thunderbolt's is that of versions 3 and 4.
LINKS = {"1 Gbit Ethernet": 1e9 / 8, "10 Gbit Ethernet": 10e9 / 8, "Thunderbolt": 40e9 / 8}
# What TCP reaches. Wi-Fi has one channel for both directions, and its figure is a round one.
NAMED_LINKS = {"wifi": 200e6 / 8, "thunderbolt": 16e9 / 8}
# An M1 Max.
USUAL_MAC = Speeds.of_a_mac(4.5)
# What is left of Ethernet's bits for TCP's data.
_PAYLOAD = 0.94
GIGABIT = 1e9 / 8 * _PAYLOAD
_BITS = {"k": 1e3, "m": 1e6, "g": 1e9}
_UNLIKE = 1.15
_BLOCKS_OF_DISK = 8
_LONGEST_SECONDS = 60
# A GPU would otherwise queue and cache over a gigabyte of our kernels' results.
_MOST_BYTES = 2**30


def shares_by_speed(speeds: Sequence[float]) -> list[float]:
    """Equal, unless the speeds differ by more than their measurement may."""
    return list(speeds) if max(speeds) > _UNLIKE * min(speeds) else [1.0] * len(speeds)


def link_rate(written: Any) -> float:
    """Bytes a second, from "1Gbit", "wifi" or "500MB/s"."""
    if (name := word(written).replace("-", "")) in NAMED_LINKS:
        return NAMED_LINKS[name]
    if bits := re.fullmatch(rf"({sizes.NUMBER}) ?([kmg])(bits?(/s)?|bps|be)", word(written)):
        rate = float(bits[1]) * _BITS[bits[2]] / 8 * _PAYLOAD
    else:
        rate = _bytes_a_second(written)
    if not 1 <= rate < 2**63:
        raise expected("a speed such as 1Gbit or 500MB/s, or wifi or thunderbolt", written)
    return rate


def disk_rate(written: Any) -> float:
    if not (rate := _bytes_a_second(written)):
        raise expected("a speed such as 3GB/s", written)
    return rate


tflops = values.number("a number above 0, such as 4.5", lambda number: 1e-6 <= number <= 1e6)


def _bytes_a_second(written: Any) -> float:
    """0 if it is no such speed. "Gb/s" means bits to some and bytes to others, so it is none."""
    if not word(written).endswith("b/s") or re.search("[GMK]b/s", written):
        return 0
    return sizes.parse_size(word(written).removesuffix("/s")) or 0


def is_float16(args: SimpleNamespace) -> bool:
    """Whether the job computes in it. An M1 does so nearly twice as fast as in bfloat16."""
    with contextlib.suppress(OSError, ValueError, AttributeError, NetworkError):
        config = json.loads((folder_of(args.model) / "config.json").read_bytes())
        parts = config, config.get("text_config") or {}
        named = (part.get(key) for part in parts for key in ("dtype", "torch_dtype"))
        return (args.compute_dtype or next(filter(None, named), None)) == "float16"
    return False


@functools.cache
def measured(
    offload_dir: str | None, with_disk: bool, budget: int | None = None, float16: bool = False
) -> Speeds | None:
    """In a child process, so that it adds nothing to this one's peak. None if that fails."""
    # Without -P the child would import the user's own files, such as a tokenize.py, from here.
    command = [
        sys.executable,
        "-P",
        "-m",
        __name__,
        json.dumps([offload_dir, with_disk, budget, float16]),
    ]
    # The limit on memory does not hold within one command buffer.
    short = {"MLX_MAX_MB_PER_BUFFER": "4"} if budget and budget < _MOST_BYTES else {}
    try:
        output = subprocess.check_output(
            command,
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
