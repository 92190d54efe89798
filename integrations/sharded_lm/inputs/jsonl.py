"""Reads a JSON Lines file: one object a line, blank lines skipped."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sharded_lm.inputs.errors import InputError, quote
from sharded_lm.inputs.text_file import read_lines

MAX_BYTES = 8_000_000_000
MAX_LINE = 64_000_000  # Characters.
MAX_DEPTH = 100

Row = dict[str, Any]

_ONE_A_LINE = "write one JSON object on each line, with no commas, brackets or comments around it"
_TOO_DEEP = f"nested over the limit of {MAX_DEPTH} levels; flatten it"
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


def read_rows(path: Path) -> Iterator[tuple[int, Row]]:
    """Each row with its line number."""
    decoder = json.JSONDecoder(object_pairs_hook=_object)
    for number, line in read_lines(path, max_bytes=MAX_BYTES, max_line=MAX_LINE):
        if line.strip():
            try:
                row = _parse(decoder, line.rstrip())
            except InputError as error:
                raise InputError(f"{path}:{number}: {error}") from None
            yield number, row


def _parse(decoder: json.JSONDecoder, line: str) -> Row:
    try:
        row = decoder.decode(line)
    except InputError:
        raise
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
    if _SURROGATE_ESCAPE.search(line):
        try:
            json.dumps(row, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:  # The tokenizer would raise, in mid-run.
            half = error.object[error.start]
            raise InputError(f"{half} is half of a character; remove or complete it") from None
    return row


def _object(pairs: list[tuple[str, Any]]) -> Row:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InputError(f"the field {quote(key)} appears twice; keep one of them")
    return found


def _check_depth(row: Row) -> None:
    level: list[Any] = [row]
    for _ in range(MAX_DEPTH):
        children = (
            c for item in level for c in (item.values() if isinstance(item, dict) else item)
        )
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise InputError(_TOO_DEEP)
