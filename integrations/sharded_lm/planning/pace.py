"""Speeds: this machine's as they are measured, and those of links and Macs that are not at hand."""

import contextlib
import functools
import json
import re
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from sharded_lm.compat.hub import NetworkError, folder_of
from sharded_lm.inputs import values
from sharded_lm.inputs.values import expected, word
from sharded_optim.integration import Speeds, sizes, speeds_here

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
    """None if that fails."""
    return speeds_here(offload_dir, with_disk, budget, float16)
