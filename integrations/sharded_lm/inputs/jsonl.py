"""Reads a JSON Lines file: one object a line, blank lines skipped."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sharded_lm.inputs.errors import InputError
from sharded_lm.inputs.text_file import read_lines

MAX_BYTES = 8_000_000_000
MAX_LINE = 64_000_000  # Characters.
MAX_DEPTH = 100

Row = dict[str, Any]

_ONE_A_LINE = "write one JSON object on each line, with no commas, brackets or comments around it"
_TOO_DEEP = f"nested over the limit of {MAX_DEPTH} levels; flatten it"


def read_rows(path: Path) -> Iterator[tuple[int, Row]]:
    """Each row with its line number."""
    is_first = True
    for number, line in read_lines(path, max_bytes=MAX_BYTES, max_line=MAX_LINE):
        if line.strip():
            if is_first and line.lstrip().startswith("["):
                raise InputError(f"{path}:{number}: the file holds a JSON array; {_ONE_A_LINE}")
            is_first = False
            try:
                row = _parse(line.rstrip())
            except InputError as error:
                raise InputError(f"{path}:{number}: {error}") from None
            yield number, row


def _parse(line: str) -> Row:
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        whole_lines = error.msg == "Extra data" or not 0 < error.pos < len(line)
        fix = _ONE_A_LINE if whole_lines else "check its quotes, commas and backslashes"
        raise InputError(f"not valid JSON ({problem}); {fix}") from None
    except ValueError:
        raise InputError("a number has too many digits; put it in quotes") from None
    except RecursionError:
        raise InputError(_TOO_DEEP) from None
    if not isinstance(row, dict):
        raise InputError(f"not a JSON object; {_ONE_A_LINE}")
    if line.count("[") + line.count("{") > MAX_DEPTH:
        _check_depth(row)
    return row


def _check_depth(row: Row) -> None:
    level: list[Any] = [row]
    for _ in range(MAX_DEPTH):
        children = (
            c for item in level for c in (item.values() if isinstance(item, dict) else item)
        )
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise InputError(_TOO_DEEP)
