"""Reads a text file however it was saved: UTF-8, -16 or -32, with any BOM and line ending."""

import codecs
import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from sharded_lm.inputs.errors import InputError

# Decoders work a block ahead, so an exception would not tell the line. Leave a mark instead:
# a lone surrogate, which no valid file decodes to.
_MARK_BAD_BYTES = "sharded_lm.mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: ("\udcff", error.end))
_NOT_TEXT = re.compile("[\udcff\0]")


def read_lines(path: Path, *, max_bytes: int, max_line: int) -> Iterator[tuple[int, str]]:
    """Each line with its number from 1. Line endings come back as a line feed."""
    too_large = f"{path}: the file is over the limit of {max_bytes:,} bytes; use a smaller one"
    try:
        with open(path, "rb") as raw:
            if os.fstat(raw.fileno()).st_size > max_bytes:
                raise InputError(too_large)
            encoding = json.detect_encoding(raw.peek(4)[:4])
            with io.TextIOWrapper(raw, encoding, _MARK_BAD_BYTES) as file:
                total = 0
                for number, line in enumerate(iter(lambda: file.readline(max_line + 1), ""), 1):
                    total += len(line)
                    if total > max_bytes:  # A pipe has no size to check beforehand.
                        raise InputError(too_large)
                    if len(line) > max_line and not line.endswith("\n"):
                        raise InputError(
                            f"{path}:{number}: the line is over the limit of {max_line:,} "
                            "characters; split it"
                        )
                    if _NOT_TEXT.search(line):
                        raise InputError(
                            f"{path}:{number}: not valid {encoding.removesuffix('-sig').upper()} "
                            "text; save the file as UTF-8"
                        )
                    yield number, line.lstrip("\ufeff")  # Joined files have a BOM at each seam.
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}); check the path") from None
