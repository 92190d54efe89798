"""The trainer's reports, with true iterations: shown, recorded, and passed on to the caller."""

import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx_lm.tuner.callbacks import TrainingCallback

from sharded_lm.training import display
from sharded_lm.training.expected import Comparison, Expected
from sharded_lm.training.feed import Feed
from sharded_lm.training.metrics import REPORTING, Metrics
from sharded_optim import ShardedOptimizer
from sharded_optim.integration import Handle


class Reports(TrainingCallback):
    """For one call of the trainer, on every rank. `done` iterations were those of earlier runs."""

    def __init__(
        self,
        optimizer: ShardedOptimizer,
        metrics: Metrics,
        feed: Feed,
        done: int,
        iters: int,
        wrapped: TrainingCallback | None,
        after_validation: Callable[[int, float], None],
    ) -> None:
        self.optimizer, self.cluster = optimizer, Handle(optimizer).cluster
        self.metrics, self.done, self.wrapped = metrics, done, wrapped
        self.feed, self.weighing = feed, feed.weighing
        self.after_validation, self.progress = after_validation, display.Progress(done, iters)
        self._empty_rows_noted = 0
        self._comparison: Comparison | None = None
        self._seconds = 0.0  # Of all the steps that have been reported.

    def expect(self, expected: Expected | None) -> None:
        self._comparison = Comparison(expected) if expected else None

    def stepped(self, iteration: int) -> None:
        self.progress.stepped(iteration, self.done + self.feed.computed(iteration - self.done))

    def on_train_loss_report(self, train_info: dict[str, Any]) -> None:
        counted, self.weighing.counted = self.weighing.counted, []
        mine = [mx.get_peak_memory(), sum(counted)]
        peaks, counts = zip(*self.cluster.share(REPORTING, mine))
        share = sum(counts) / (len(counted) * len(counts))
        iteration = train_info["iteration"] + self.done
        loss = train_info["train_loss"] / share if share else math.nan
        computed = self.feed.computed(train_info["iteration"])
        self._seconds += self.feed.args.steps_per_report / train_info["iterations_per_second"]
        if self._comparison:
            self._comparison.memory(peaks)
            self._comparison.time(computed / self.feed.args.grad_accumulation_steps, self._seconds)
        if self.feed.folds:
            train_info = train_info | self._even_speeds(train_info, computed)
        figures = display.Figures(loss, train_info["tokens_per_second"], max(peaks))
        self.progress.trained(iteration, self.done + computed, figures)
        self.metrics.add(
            {
                "iteration": iteration,
                "loss": loss,
                "grad_norm": self.optimizer.grad_norm.item(),
                "learning_rate": train_info["learning_rate"],
                "tokens_per_second": train_info["tokens_per_second"],
                "skipped_steps": self.optimizer.skipped_steps,
                "peak_bytes": max(peaks),
            }
        )
        if not self._empty_rows_noted:
            self.note_empty_rows()
        if self.wrapped is not None:
            self.wrapped.on_train_loss_report(
                train_info | {"iteration": iteration, "train_loss": loss}
            )

    def _even_speeds(self, train_info: dict[str, Any], computed: int) -> dict[str, float]:
        """Since the run began, because a fold takes all its time in its first step."""
        steps_a_second = computed / self._seconds
        tokens_a_step = train_info["trained_tokens"] / train_info["iteration"]
        return {
            "iterations_per_second": steps_a_second,
            "tokens_per_second": tokens_a_step * steps_a_second,
        }

    def on_val_loss_report(self, val_info: dict[str, Any]) -> None:
        iteration, loss = val_info["iteration"] + self.done, val_info["val_loss"]
        self.progress.validated(iteration, loss)
        self.metrics.add_validation(iteration, loss)
        if self.wrapped is not None:
            self.wrapped.on_val_loss_report(val_info | {"iteration": iteration})
        self.after_validation(iteration, loss)

    def note_empty_rows(self) -> None:
        """All ranks."""
        count = sum(self.cluster.share(REPORTING, self.weighing.empty_rows))
        if count > self._empty_rows_noted:
            self._empty_rows_noted = count
            display.say(
                "note",
                f"training rows with no target so far: {count}. They count for nothing. If their "
                "prompts fill max_seq_length, raise it",
            )
