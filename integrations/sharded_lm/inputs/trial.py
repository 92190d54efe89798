"""Trying the data before the first step, with the model's own template and tokenizer.

Only the rows that the run will draw are tokenized, and the trainer then uses those very tokens.
"""

from array import array
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from sharded_lm.compat.datasets import CachedRows, WatchedTokenizer
from sharded_lm.compat.draws import Draws, foresee
from sharded_lm.inputs import data
from sharded_lm.inputs.errors import InputError, printable, quote
from sharded_lm.inputs.masks import Hidden, hidden_part
from sharded_optim.integration import progress, warn

_MOST_NAMED = 10
# Of the rows that the run never draws, at most this many odd ones are tried in a split.
_MOST_SPARE = 1000
_ROWS_AT_A_TIME = 500


class Split(CachedRows):
    """A split as the trainer gets it. A row is tokenized and checked when it is first read.

    Its tokens are kept in four bytes each, where mlx-lm's lists would take about forty.
    """

    def __init__(
        self,
        name: str,
        rows: Any,
        source: data.Source | None,
        tokenizer: WatchedTokenizer,
        vocabulary: int | None,
        args: SimpleNamespace,
    ) -> None:
        super().__init__(rows)
        self.name, self.rows, self.source = name, rows, source
        self._tokenizer, self._vocabulary, self._args = tokenizer, vocabulary, args
        # Of the rows read so far, those whose mask hides the answer's start, or earlier replies.
        self.start_hidden: list[int] = []
        self.replies_hidden: list[int] = []

    def title(self) -> str:
        return self.source.path.name if self.source else f"the {self.name} split"

    def place(self, index: int) -> str:
        if self.source:
            return f"{self.source.path}:{self.source.lines[index]}"
        return f"row {index + 1} of {self.title()}"

    def tokenize(self, index: int) -> tuple[Any, int]:
        try:
            tokens, masked = self.rows.process(self.rows[index])
        except Exception as error:  # A chat template may raise anything.
            raise self._refusal(index, self._cause(index, error)) from None
        if self._vocabulary and max(tokens, default=0) >= self._vocabulary:
            self._check_tokens(index, tokens, self._vocabulary)
        if self._args.mask_prompt:
            self._check_mask(index, tokens)
        return array("i", tokens), masked

    def _cause(self, index: int, error: Exception) -> str:
        cause = self.source and self.source.form.cause(self.rows[index], self._failure)
        return (
            cause or f"the model's chat template or tokenizer fails on it ({error}); change the row"
        )

    def _failure(self, row: Any) -> str | None:
        try:
            self.rows.process(row)
        except Exception as error:
            return repr(error)
        return None

    def _check_tokens(self, index: int, tokens: list[int], vocabulary: int) -> None:
        """MLX does not check an index: it would read whatever lies behind the table."""
        for token in tokens[: self._args.max_seq_length]:
            if token >= vocabulary:
                raise self._refusal(
                    index,
                    f"the token {quote(self._tokenizer.decode([token]))} has the id {token}, and "
                    f"the model's embedding has only {vocabulary} rows; add rows to the embedding "
                    "and the head and raise vocab_size, or take the token out of the tokenizer",
                )

    def _check_mask(self, index: int, tokens: list[int]) -> None:
        *earlier, last = self._tokenizer.whole_chat
        hidden = hidden_part(last, tokens, self._tokenizer.prompt_tokens, self._text)
        if hidden is Hidden.ALL:
            raise self._refusal(
                index,
                "mask_prompt would hide the whole answer, because the model's chat template writes "
                "the prompt in one way alone and in another before the answer; drop mask_prompt, "
                "or change the template or the row",
            )
        if hidden is Hidden.START:
            self.start_hidden.append(index)
        if any(isinstance(m, dict) and m.get("role") == "assistant" for m in earlier):
            self.replies_hidden.append(index)

    def _text(self, tokens: list[int]) -> str:
        """With no special tokens, whose names might be taken for a short answer."""
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def _refusal(self, index: int, problem: str) -> InputError:
        return InputError(f"{self.place(index)}: {problem}")


def load_splits(
    args: SimpleNamespace, records: data.Records | None, tokenizer: Any, vocabulary: int | None
) -> list[Split]:
    """The train, valid and test sets. No row is tokenized yet."""
    watched = WatchedTokenizer(tokenizer)
    sources = records.sources if records else {}
    return [
        Split(name, rows, sources.get(name), watched, vocabulary, args)
        for name, rows in zip(data.SPLITS, data.datasets(args, records, watched))
    ]


def try_rows(
    args: SimpleNamespace, splits: Sequence[Split], keep_in_step: Callable[[], None]
) -> list[Draws]:
    """Refuse the run if it would draw a bad row. Returns what it will draw from each split.

    `keep_in_step` is called now and then, so that a fast rank never waits long for a slow one.
    """
    draws = foresee(args, *splits)
    problems: list[str] = []
    for split, drawn in zip(splits, draws):
        rows = drawn.rows()
        for start in range(0, len(rows), _ROWS_AT_A_TIME):
            progress.report("data", start / len(rows))
            problems += _problems(split, rows[start : start + _ROWS_AT_A_TIME])
            if len(problems) > _MOST_NAMED:
                raise InputError(*problems[:_MOST_NAMED], "more rows have such faults")
            keep_in_step()
    if problems:
        raise InputError(*problems)
    _warn_of_spare_rows(splits, draws)
    return draws


def _problems(split: Split, rows: Sequence[int]) -> list[str]:
    problems: list[str] = []
    for index in rows:
        try:
            split[index]
        except InputError as error:
            problems += error.problems
    return problems


def _warn_of_spare_rows(splits: Sequence[Split], draws: Sequence[Draws]) -> None:
    """A longer run would draw these, so the user may as well hear of the likely ones now."""
    problems: list[str] = []
    for split, drawn in zip(splits, draws):
        if split.source:
            spare = sorted(set(split.source.odd).difference(drawn.rows()))
            problems += _problems(split, spare[:_MOST_SPARE])
    if problems:
        warn(
            f"Rows that are broken, but that this run never draws: {len(problems)} or more. "
            f"First {printable(problems[0])}"
        )
