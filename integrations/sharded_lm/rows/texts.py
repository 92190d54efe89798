"""The tokens of a row that is plain text."""

import functools
from typing import Any

from sharded_lm.rows.messages import checked_text
from sharded_lm.rows.sequence import BadRow, Sequence


class Texts:
    """A text gets the tokenizer's opening marks and a stop token, unless it has them already."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def sequence(self, text: Any, field: str) -> Sequence:
        if not isinstance(text, str):
            raise BadRow(f"{field!r} is not a string; write it as text in double quotes")
        if not text:
            raise BadRow(f"{field!r} is empty; fill it in or remove the row")
        tokens = self._tokenizer.encode(checked_text(text))
        opening, closing = self._marks
        if opening and tokens[: 2 * len(opening)] == 2 * opening:
            tokens = tokens[len(opening) :]
        if closing and tokens[-2 * len(closing) :] == 2 * closing:
            tokens = tokens[: -len(closing)]
        stop = self._tokenizer.eos_token_id
        if stop is not None and tokens[-1:] != [stop]:
            tokens = [*tokens, stop]
        return Sequence.after(tokens, 0)

    @functools.cached_property
    def _marks(self) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before and after every text."""
        marked = self._tokenizer.encode("a")
        bare = self._tokenizer.encode("a", add_special_tokens=False)
        for start in range(len(marked)):
            if marked[start : start + len(bare)] == bare:
                return marked[:start], marked[start + len(bare) :]
        return [], []
