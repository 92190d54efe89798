"""Options, written as the flags that a user would type."""

from collections.abc import Mapping
from typing import Any


def as_flags(options: Mapping[str, Any]) -> list[str]:
    """`{"lean_state": True, "batch_size": 2}` gives `["--lean-state", "--batch-size 2"]`."""
    flags = []
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, list):
            value = ",".join(map(str, value))
        flags.append(flag if value is True else f"{flag} {value}")
    return flags
