"""Changing how updates are laid out as the run goes on, by its real memory and speeds.

No layout changes the result, so none of this does.
"""

import math
import time
from collections import deque
from dataclasses import replace

import mlx.core as mx

from sharded_lm.planning.pace import shares_by_speed
from sharded_lm.planning.planner import MARGIN
from sharded_lm.planning.set_up import Choice
from sharded_lm.training import display
from sharded_lm.training.batcher import Batcher
from sharded_optim.integration import PROBE_BYTES, Handle, probe_speed, size_text

_STEERING = "steering the run"
_SECONDS_BETWEEN_PROBES = 3.0
# Other work can only slow a probe, so a rank's speed is the best of its last few.
_PROBES = 3


class Steering:
    """For all ranks. A pass has `fold` micro-batches, and `kept_load` is as in a `Choice`."""

    def __init__(
        self,
        handle: Handle,
        batcher: Batcher,
        choice: Choice | None,
        fold: int,
        recomputes: bool,
        follows_speeds: bool,
    ) -> None:
        self._handle, self._batcher, self._choice, self.fold = handle, batcher, choice, fold
        self.kept_load = choice.kept_load if choice else 0.0 if recomputes else math.inf
        # A step that was compiled before one of these no longer holds.
        self.steps_down = 0
        self._follows_speeds = follows_speeds and handle.cluster.size > 1
        self._speeds = deque[float](maxlen=_PROBES)
        self._probed = -math.inf
        self._peak_before = mx.get_peak_memory()

    def steer(self) -> None:
        """Between two updates."""
        if not (self._choice or self._follows_speeds):
            return
        excesses, speeds = zip(
            *self._handle.cluster.share(_STEERING, [self._excess(), self._speed()])
        )
        if all(speeds):
            self._batcher.layout = replace(self._batcher.layout, shares=shares_by_speed(speeds))
        if max(excesses) > 0 and self.steps_down < 2:
            self._step_down(max(excesses))

    def _excess(self) -> float:
        """The bytes to free, if the budget was passed."""
        budget = self._choice.budgets[self._handle.cluster.rank] if self._choice else math.inf
        peak = mx.get_peak_memory()
        return peak - budget / MARGIN if peak > max(budget, self._peak_before) else 0

    def _speed(self) -> float | None:
        # A probe must fit in what the last step has freed, or it would raise the peak.
        has_room = mx.get_peak_memory() - mx.get_active_memory() > PROBE_BYTES
        is_due = time.monotonic() - self._probed > _SECONDS_BETWEEN_PROBES
        if self._follows_speeds and has_room and is_due:
            self._speeds += [probe_speed() for _ in range(1 if self._speeds else _PROBES)]
            self._probed = time.monotonic()
        return max(self._speeds, default=None)

    def _step_down(self, excess: float) -> None:
        """First by twice the excess, since the plan's figures are in doubt. Then all the way."""
        assert self._choice is not None
        choice, changes = self._choice, []
        wanted = math.inf if self.steps_down else 2 * excess
        if self.kept_load and not self._handle.tile_tokens:
            share = max(0.0, 1 - wanted / choice.kept_bytes) if choice.kept_bytes else 0.0
            self.kept_load = share * min(self.kept_load, choice.graded_blocks * max(choice.loads))
            wanted -= choice.kept_bytes
            changes.append("computes more blocks again in backward")
        if wanted > 0 and (freed := self._handle.stop_keeping(wanted)):
            wanted -= freed
            changes.append(f"keeps {size_text(freed)} less of the weights")
        if (
            wanted > 0
            and choice.may_shrink
            and (self.fold > 1 or max(self._batcher.layout.rows) > 1)
        ):
            self._take_smaller_passes(math.inf if self.steps_down else 2)
            changes.append("takes smaller passes")
        self.steps_down += 1
        passed = f"a peak of {size_text(mx.get_peak_memory())} here" if self._excess() else "a rank"
        if changes:
            display.say(
                "note",
                f"{passed} has passed the budget, so the run now {', and '.join(changes)}. Its "
                "result is the same, and its peak is counted anew",
            )
            mx.clear_cache()
            mx.reset_peak_memory()
            self._peak_before = 0
        else:
            self.steps_down = 2
            display.say(
                "warning",
                f"{passed} has passed the budget, and the run can take no less. If memory runs "
                "short, lower memory_budget or max_seq_length, and resume",
            )

    def _take_smaller_passes(self, factor: float) -> None:
        assert self._choice is not None
        layout = self._batcher.layout
        self.fold = max(1, math.ceil(self.fold / factor))
        rows = [max(1, int(rows / factor)) for rows in layout.rows]
        loads = [load / min(factor, 4) for load in self._choice.loads]
        self._batcher.layout = replace(layout, rows=rows, most_loads=loads)
