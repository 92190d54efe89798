"""A run's reports: shown, recorded, and passed on to the caller's callback."""

import math
from dataclasses import dataclass

import mlx.core as mx
from mlx_lm.tuner.callbacks import TrainingCallback

from sharded_lm.compat.trainer import Stepped
from sharded_lm.training import display
from sharded_lm.training.expected import Comparison, Expected
from sharded_lm.training.feed import Pass
from sharded_lm.training.metrics import REPORTING, Metrics
from sharded_lm.training.schedule import Schedule
from sharded_optim import ShardedOptimizer
from sharded_optim.integration import Handle


@dataclass
class _Tally:
    """Sums over some iterations. Their mean loss is `loss / weight`."""

    loss: float = 0.0
    weight: float = 0.0
    targets: float = 0.0
    seconds: float = 0.0
    iterations: int = 0

    def add(self, other: "_Tally", share: float) -> None:
        """One iteration, which is that share of `other`."""
        self.loss += share * other.loss
        self.weight += share * other.weight
        self.targets += share * other.targets
        self.seconds += share * other.seconds
        self.iterations += 1


class Reports:
    """For all ranks. The iterations of an update share its figures alike."""

    def __init__(
        self,
        optimizer: ShardedOptimizer,
        metrics: Metrics,
        schedule: Schedule,
        callback: TrainingCallback | None,
        expected: Expected | None,
    ) -> None:
        self._optimizer, self._cluster = optimizer, Handle(optimizer).cluster
        self._metrics, self._schedule, self._callback = metrics, schedule, callback
        self._progress = display.Progress(schedule.done, schedule.last)
        self._comparison = Comparison(expected) if expected else None
        # The passes that no iteration has been given yet, and the last iteration that was.
        self._passes, self._given = _Tally(), schedule.done
        self._unreported, self._reported, self._in_all = _Tally(), _Tally(), _Tally()

    def stepped(self, taken: Pass, figures: Stepped) -> None:
        self._passes.loss += figures.loss * taken.weight
        self._passes.weight += taken.weight * taken.counts
        self._passes.targets += figures.targets
        self._passes.seconds += figures.seconds
        self._progress.stepped(self._given, self._schedule.accumulation / taken.of)

    def reach(self, iteration: int) -> None:
        """The passes since the last call were those of the iterations up to this one."""
        passes, self._passes = self._passes, _Tally()
        covered = range(self._given + 1, iteration + 1)
        self._given = iteration
        # Iterations after the last update compute nothing, so a report of only those repeats it.
        left_over = not self._schedule.updates_at(iteration) and not passes.seconds
        for own in covered:
            if not left_over:
                self._unreported.add(passes, 1 / len(covered))
                self._in_all.add(passes, 1 / len(covered))
            if self._schedule.reports_at(own):
                if self._unreported.iterations:
                    self._reported, self._unreported = self._unreported, _Tally()
                self.report(own)

    def report(self, iteration: int) -> None:
        tally, optimizer = self._reported, self._optimizer
        peaks, weights = zip(*self._cluster.share(REPORTING, [mx.get_peak_memory(), tally.weight]))
        loss = tally.loss * len(weights) / sum(weights) if sum(weights) else math.nan
        per_second = 1 / tally.seconds if tally.seconds else 0.0
        if self._comparison:
            self._comparison.memory(peaks)
            updates = self._in_all.iterations / self._schedule.accumulation
            self._comparison.time(updates, self._in_all.seconds)
        shared = {
            "iteration": iteration,
            "learning_rate": optimizer.learning_rate.item(),
            "tokens_per_second": tally.targets * per_second,
        }
        self._progress.trained(
            iteration, display.Figures(loss, tally.targets * per_second, max(peaks))
        )
        self._metrics.add(
            shared
            | {
                "loss": loss,
                "grad_norm": optimizer.grad_norm.item(),
                "skipped_steps": optimizer.skipped_steps,
                "peak_bytes": max(peaks),
            }
        )
        if self._callback is not None:
            self._callback.on_train_loss_report(
                shared
                | {
                    "train_loss": loss,
                    "iterations_per_second": tally.iterations * per_second,
                    "trained_tokens": round(self._in_all.targets),
                    "peak_memory": mx.get_peak_memory() / 1e9,
                }
            )

    def validated(self, iteration: int, loss: float, seconds: float) -> None:
        self._progress.validated(iteration, loss)
        self._metrics.add_validation(iteration, loss)
        if self._callback is not None:
            info = {"iteration": iteration, "val_loss": loss, "val_time": seconds}
            self._callback.on_val_loss_report(info)
