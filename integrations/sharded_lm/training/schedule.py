"""What happens at each iteration. An iteration stands for one batch of `batch_size` rows."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Schedule:
    """Of the iterations after those `done` by earlier runs, up to the `last`."""

    done: int
    last: int
    accumulation: int
    report_every: int
    # None if the run does not validate.
    validate_every: int | None
    save_every: int
    # Whether the last validation is of the last weights. In mlx-lm it is before the last iteration.
    validates_result: bool = False

    @classmethod
    def of(cls, args: Any, done: int, last: int, validates: bool, result: bool) -> "Schedule":
        """`args` are the trainer's."""
        validate_every = args.steps_per_eval if validates else None
        periods = args.steps_per_report, validate_every, int(args.steps_per_save)
        return cls(done, last, args.grad_accumulation_steps, *periods, result)

    @property
    def iterations(self) -> range:
        return range(self.done + 1, self.last + 1)

    def validates_before(self, iteration: int) -> bool:
        if self.validate_every is None:
            return False
        if iteration == self.last:
            return iteration == 1 or not self.validates_result
        return iteration == 1 or iteration % self.validate_every == 0

    def validates_after(self, iteration: int) -> bool:
        return self.validate_every is not None and self.validates_result and iteration == self.last

    def updates_at(self, iteration: int) -> bool:
        return (iteration - self.done) % self.accumulation == 0

    def reports_at(self, iteration: int) -> bool:
        return iteration == self.last or iteration % self.report_every == 0

    def saves_at(self, iteration: int) -> bool:
        return iteration % self.save_every == 0

    def checkpoints_at(self, iteration: int) -> bool:
        """At the last update up to a save or the end."""
        until_next = min(-iteration % self.save_every, self.last - iteration)
        return self.updates_at(iteration) and until_next < self.accumulation
