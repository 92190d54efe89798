"""The error that the commands print in place of a traceback."""

import difflib
from collections.abc import Iterable


def printable(text: str) -> str:
    """Messages quote the user's text, which may hold line breaks or control characters."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class InputError(ValueError):
    """Flags, a config file or data are wrong. A line for each problem names its cause and fix."""

    def __init__(self, *problems: str) -> None:
        self.problems = list(map(printable, problems))
        super().__init__("\n".join(self.problems))


def error_lines(command: str, error: Exception) -> str:
    problems = error.problems if isinstance(error, InputError) else [" ".join(str(error).split())]
    return "\n".join(f"{command}: error: {printable(problem)}" for problem in problems)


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
