"""The error that the commands print in place of a traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A flag, config file or data file is wrong. One line names the cause and the fix."""

    def __init__(self, message: str) -> None:
        # Messages quote the user's text, which may hold line breaks or control characters.
        super().__init__("".join(c if c.isprintable() else ascii(c)[1:-1] for c in message))


def quote(text: str) -> str:
    """`text` in quotes, short enough for a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known name that `word` abbreviates or misspells, if there is one."""
    names = sorted(known)
    completions = [name for name in names if name.startswith(word)] if len(word) > 2 else []
    matches = difflib.get_close_matches(
        word[:100], completions or names, 1, 0 if completions else 0.6
    )
    return matches[0] if matches else None
