"""Telling the user when a run takes much more memory or time than its plan said."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sharded_lm.planning.planner import MARGIN
from sharded_lm.planning.text import duration
from sharded_lm.training import display
from sharded_optim.integration import size_text

_MUCH_SLOWER = 1.5
# The first updates also trace and compile, once for each length of row.
_FEWEST_UPDATES, _FEWEST_SECONDS = 3, 120


@dataclass(frozen=True)
class Expected:
    peaks: Sequence[int]  # By rank.
    seconds_per_update: float


class Comparison:
    """Says each of the two things at most once."""

    def __init__(self, expected: Expected) -> None:
        self._expected = expected
        self._told_memory = self._told_time = False
        # The updates and the seconds when the first of them had been reported.
        self._first: tuple[float, float] | None = None

    def memory(self, peaks: Sequence[int]) -> None:
        for rank, (peak, planned) in enumerate(zip(peaks, self._expected.peaks)):
            if peak > MARGIN * planned and not self._told_memory:
                self._told_memory = True
                who = f"rank {rank}" if len(peaks) > 1 else "the run"
                display.say(
                    "note",
                    f"{who} has peaked at {size_text(peak)}, where the plan said "
                    f"{size_text(planned)}. If memory runs short, lower memory_budget",
                )

    def time(self, updates: float, seconds: float) -> None:
        """Both are totals for this run's steps so far."""
        if self._first is None:
            self._first = (updates, seconds) if updates >= 1 else None
            return
        updates, seconds = updates - self._first[0], seconds - self._first[1]
        planned = self._expected.seconds_per_update
        each = seconds / updates if updates >= _FEWEST_UPDATES else math.nan
        if seconds >= _FEWEST_SECONDS and each > _MUCH_SLOWER * planned and not self._told_time:
            self._told_time = True
            display.say(
                "note",
                f"an update takes {duration(each)}, where the plan said {duration(planned)}. "
                "Other programs, swapping, heat or a low power mode may be slowing a machine",
            )
