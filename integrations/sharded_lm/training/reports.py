"""A run's reports: shown, recorded, and passed on to the caller's callback."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
from mlx_lm.tuner.callbacks import TrainingCallback

from sharded_lm.compat.trainer import Stepped
from sharded_lm.planning.text import duration
from sharded_lm.training import display
from sharded_lm.training.expected import Comparison, Expected
from sharded_lm.training.feed import Pass
from sharded_lm.training.metrics import REPORTING, Metrics
from sharded_lm.training.schedule import Schedule
from sharded_optim import ShardedOptimizer
from sharded_optim.integration import Handle

_WORTH_TELLING = 0.05


@dataclass
class _Tally:
    """Sums over some iterations. Their mean loss is `loss / weight`."""

    loss: float = 0.0
    weight: float = 0.0
    targets: float = 0.0
    seconds: float = 0.0
    iterations: int = 0
    tokens: float = 0.0
    spared: float = 0.0
    # This rank's sums beside the loss, weighted as that is.
    others: dict[str, float] = field(default_factory=dict)

    def add(self, other: "_Tally", share: float) -> None:
        """One iteration, which is that share of `other`."""
        self.loss += share * other.loss
        self.weight += share * other.weight
        self.targets += share * other.targets
        self.seconds += share * other.seconds
        self.iterations += 1
        self.tokens += share * other.tokens
        self.spared += share * other.spared
        self.add_others(other.others, share)

    def add_others(self, others: Mapping[str, Any], share: float) -> None:
        for name, value in others.items():
            self.others[name] = self.others.get(name, 0.0) + share * float(value)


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
        self._passes.tokens += taken.tokens or figures.targets
        self._passes.spared += taken.spared
        self._passes.add_others(taken.sums, taken.weight)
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
        own = [mx.get_peak_memory(), tally.weight, tally.others]
        peaks, weights, sums = zip(*self._cluster.share(REPORTING, own))
        others = {name: sum(rank[name] for rank in sums) / sum(weights) for name in tally.others}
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
            iteration, display.Figures(loss, tally.tokens * per_second, max(peaks), others)
        )
        self._metrics.add(
            shared
            | others
            | {
                "loss": loss,
                "real_tokens_per_second": tally.tokens * per_second,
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

    def validated(self, iteration: int, scores: Mapping[str, float], seconds: float) -> None:
        self._progress.validated(iteration, scores)
        self._metrics.add_validation(iteration, scores)
        if self._callback is not None:
            info = {f"val_{name}": value for name, value in scores.items()}
            self._callback.on_val_loss_report({"iteration": iteration, **info, "val_time": seconds})

    def work_done(self, tokens_read: int) -> str:
        """`tokens_read` did not go through the frozen lower blocks again."""
        done = self._in_all
        if not (done.tokens and done.seconds):
            return ""
        text = f"{done.tokens:,.0f} tokens in {duration(done.seconds)}"
        if (repeated := done.spared / done.tokens) > _WORTH_TELLING:
            text += f"; {repeated:.0%} of them repeated another row's start, and were spared"
        if tokens_read:
            text += f"; frozen blocks' outputs were reused for {tokens_read:,}"
        return text
