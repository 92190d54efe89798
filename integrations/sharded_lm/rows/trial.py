"""Trying the data before the first step, with the model's own template and tokenizer.

Only the rows that the run will draw are tokenized, and training then uses those very tokens.
"""

from collections.abc import Callable, Mapping, Sequence

from sharded_lm.inputs.errors import InputError, printable
from sharded_lm.rows.split import Split
from sharded_optim.integration import progress, warn

_MOST_NAMED = 10
# Of the rows that the run never draws, at most this many odd ones are tried in a split.
_MOST_SPARE = 1000
_ROWS_AT_A_TIME = 500

# For each split, the indices of the rows that the run will draw, in the file's order.
Drawn = Mapping[Split, Sequence[int]]


def try_rows(drawn: Drawn, keep_in_step: Callable[[], None]) -> None:
    """Refuse the run if it would draw a bad row.

    `keep_in_step` is called now and then, so that a fast rank never waits long for a slow one.
    """
    problems: list[str] = []
    for split, rows in drawn.items():
        for start in range(0, len(rows), _ROWS_AT_A_TIME):
            progress.report("data", start / len(rows))
            problems += _problems(split, rows[start : start + _ROWS_AT_A_TIME])
            if len(problems) > _MOST_NAMED:
                raise InputError(*problems[:_MOST_NAMED], "more rows have such faults")
            keep_in_step()
    if problems:
        raise InputError(*problems)
    _warn_of_spare_rows(drawn)


def _problems(split: Split, rows: Sequence[int]) -> list[str]:
    problems: list[str] = []
    for index in rows:
        try:
            split[index]
        except InputError as error:
            problems += error.problems
    return problems


def _warn_of_spare_rows(drawn: Drawn) -> None:
    """A longer run would draw these, so the user may as well hear of the likely ones now."""
    problems: list[str] = []
    for split, rows in drawn.items():
        if split.source:
            spare = sorted(set(split.source.odd).difference(rows))
            problems += _problems(split, spare[:_MOST_SPARE])
    if problems:
        warn(
            f"Rows that are broken, but that this run never draws: {len(problems)} or more. "
            f"First {printable(problems[0])}"
        )
