"""Sizes as people write them, for keywords, flags and config files alike."""

import re
from decimal import Decimal

_DIGITS = r"[0-9][0-9_]{0,39}"
# In lower case. The lengths are bounded so that no text can make a huge number.
NUMBER = rf"[-+]?(?:{_DIGITS}(?:\.[0-9_]{{0,40}})?|\.{_DIGITS})(?:e[-+]?[0-9]{{1,3}})?"
SIZE_EXAMPLES = "a size such as 24GB, 1.5GiB or a number of bytes"
_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}


def parse_size(text: str) -> int | None:
    """Bytes, or None if `text` is not a size. GB is 10^9, as in mlx-lm; GiB is 2^30."""
    match = re.fullmatch(rf"({NUMBER})\s*([a-z]*)", text.strip().lower())
    if not match or match[2] not in _UNITS:
        return None
    count = Decimal(match[1].replace("_", "")) * _UNITS[match[2]]
    return int(count) if count == 0 or 1 <= count < 2**63 else None
