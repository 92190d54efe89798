"""One call of mlx-lm's trainer with a sharded optimizer, and all that we do around it."""

import contextlib
import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from mlx_lm.tuner import trainer

from sharded_lm.compat.adapters import merged
from sharded_lm.compat.console import stock_display_off
from sharded_lm.compat.datasets import digest_of
from sharded_lm.compat.saves import Period
from sharded_lm.compat.validation import ALL_BATCHES
from sharded_lm.inputs.checks import rows_by_rank
from sharded_lm.planning.whole_run import wear_warning
from sharded_lm.training import display
from sharded_lm.training.batches import Weighing
from sharded_lm.training.checkpointer import Checkpointer
from sharded_lm.training.departure import telling_what_is_safe
from sharded_lm.training.expected import Expected
from sharded_lm.training.feed import Feed, Finished, fold_size
from sharded_lm.training.metrics import Metrics
from sharded_lm.training.output import Output
from sharded_lm.training.position import Position
from sharded_lm.training.reports import Reports
from sharded_lm.training.signals import stopping_gently
from sharded_optim.integration import Cluster, CompileOff, Handle

_STARTING = "starting to train"
_SHARED_ARGS = (
    "batch_size",
    "iters",
    "val_batches",
    "steps_per_report",
    "steps_per_eval",
    "steps_per_save",
    "grad_checkpoint",
    "grad_accumulation_steps",
)


@dataclass(frozen=True)
class Settings:
    """The options that we add to the trainer's. `sharded_lm.train` documents them."""

    resume: bool
    keep_checkpoints: int
    keep_best: bool
    row_shares: Sequence[float] | None
    # For the plot's title.
    model_name: str | None = None
    # Whether the main weights file has the adapters merged into their layers.
    merges: bool = False
    # With tiles: the most micro-batches to fold, if a plan has found that not all would fit.
    fold: int | None = None
    expected: Expected | None = None


class Run:
    """Calls the trainer once, and does its saving for it. Every method is for all ranks.

    A run begins (afresh, or from a checkpoint), trains until its last iteration or a signal, and
    ends with a save. The trainer counts steps from 1 each time, so an iteration is a step plus the
    iterations `done` by earlier runs. `stock` holds the trainer's keywords.
    """

    def __init__(self, stock: dict[str, Any], settings: Settings) -> None:
        self.stock = stock
        self.settings = settings
        self.optimizer = stock["optimizer"]
        self.args = args = stock["args"]
        self.handle = Handle(self.optimizer)
        self.cluster = cluster = self.handle.cluster
        valid_set = stock["val_dataset"]
        rows = _agree_on_settings(cluster, args, settings, bool(valid_set))
        inner = stock.get("iterate_batches", trainer.iterate_batches)
        self.weighing = Weighing(stock["loss"], inner, cluster.rank, rows)
        self.position = Position(cluster, args, stock["train_dataset"], valid_set)
        self.output = Output(self.optimizer, args.adapter_file, settings.keep_checkpoints)
        if settings.merges:
            self.output.merged = merged(stock["model"])
        self.checkpointer = Checkpointer(self.handle, stock["model"], self.output, self.position)
        self._valid_digest = None
        if settings.keep_best and cluster.rank == 0:
            self._valid_digest = digest_of(valid_set, args.max_seq_length)
        self.fold = fold_size(self.handle, stock, settings.fold)
        # The gradient passes of an update.
        self.passes = math.ceil(args.grad_accumulation_steps / self.fold)
        self.done = 0
        # The iteration whose weights were last saved.
        self.saved: int | None = None
        # Whether a signal has ended the run early.
        self.stopped = False

    def __call__(
        self,
        write_config: Callable[[], None],
        on_no_update: Callable[[str], None],
        start: str | None = None,
    ) -> None:
        """Rank 0 calls `write_config` once the folder is ours. The file `start` was loaded."""
        output = self.output
        saves = f"a checkpoint in {output.checkpoints}" if output.keep else str(output.weights)
        with display.showing_progress(), stopping_gently(self.cluster, saves):
            self._begin(start)
            with telling_what_is_safe(self.cluster, self.checkpointer.what_is_safe):
                output.label_with(write_config, last=max(self.done, self.args.iters))
                self.metrics = Metrics(self.cluster, output.folder, self.done, self._title())
                if self.done < self.args.iters:
                    keys = "Ctrl-C, even on mlx.launch," if self.cluster.size > 1 else "Ctrl-C"
                    display.say("note", f"{keys} saves {saves} and then stops")
                    self._call_trainer()
                if self.args.iters > 0 and not self.stopped and not self.optimizer.step.item():
                    on_no_update(self._why_no_update())
                self._end()

    def _begin(self, start: str | None) -> None:
        self.output.prepare()
        if self.settings.resume and (extra := self.output.resume()) is not None:
            self.checkpointer.restore(extra)
            self.done = self.position.iteration
            left = self.args.iters - self.done
            rest = f"{left} are left" if left > 0 else "none are left"
            display.say(
                "load", f"resuming after iteration {self.done} of {self.args.iters}; {rest}"
            )
        else:
            if self.settings.resume:
                display.say("note", f"no checkpoint in {self.output.folder}, so starting afresh")
            self.output.start_afresh(start)
        if self.settings.row_shares:
            self.position.check_same_draws()
        left = max(0, self.args.iters - self.done)
        saves = left // self.args.steps_per_save + 1
        self.output.forecast(saves)
        self._warn_of_wear(left // self.args.grad_accumulation_steps, saves)

    def _warn_of_wear(self, updates: int, saves: int) -> None:
        weights, checkpoint = self.handle.file_sizes()
        each_save = 2 * weights + (checkpoint if self.output.keep else 0)
        each_update = max(
            self.cluster.share(_STARTING, self.handle.own_costs(self.passes).disk.written)
        )
        if warning := wear_warning(updates * each_update + saves * each_save):
            display.say("warning", warning)

    def _call_trainer(self) -> None:
        args = copy.copy(self.args)
        args.iters -= self.done
        args.steps_per_eval = self._continued(args.steps_per_eval)
        args.steps_per_report = self._continued(args.steps_per_report)
        args.steps_per_save = Period(args.steps_per_save, self._after_step)
        feed = Feed(self.handle, args, self.weighing, self.position, self.fold)
        args.val_batches = ALL_BATCHES
        callback = self.stock["training_callback"]
        self.reports = Reports(
            self.optimizer,
            self.metrics,
            feed,
            self.done,
            self.args.iters,
            callback,
            self._validated,
        )
        self.reports.expect(self.settings.expected)
        ours: dict[str, Any] = {"args": args, "iterate_batches": feed.batches, "loss": feed.loss}
        ours["training_callback"] = self.reports
        with contextlib.ExitStack() as held, contextlib.suppress(Finished):
            held.callback(self.handle.count_only, 1)
            if self.fold > 1:
                held.callback(CompileOff().end)
            if self.cluster.rank == 0:
                held.enter_context(stock_display_off())
            trainer.train(**self.stock | ours)
        self.optimizer.discard_gradients()
        self.reports.note_empty_rows()

    def _title(self) -> str:
        model = self.settings.model_name or getattr(self.stock["model"], "model_type", "a model")
        return f"{model} (folder: {self.output.folder.name})"

    def _why_no_update(self) -> str:
        if skipped := self.optimizer.skipped_steps:
            why = f"the gradients were not finite {skipped} times. Check the model and data"
        elif self.position.iteration:
            why = "no row had a target. Raise max_seq_length, or drop mask_prompt"
        else:
            why = "the run was shorter than grad_accumulation_steps. Raise iters"
        return f"This run made no update, so nothing was trained: {why}."

    def _end(self) -> None:
        if self.saved != self.position.iteration:
            self.output.save_weights()
        self.checkpointer.save()
        self.metrics.finish()
        if self.stopped:
            then = "; continue with --resume" if self.output.keep else ""
            display.say("stop", f"at iteration {self.position.iteration}{then}")
            raise SystemExit(0)

    def _validated(self, iteration: int, loss: float) -> None:
        if self.settings.keep_best:
            self.output.keep_if_best(iteration, loss, self._valid_digest)
        self.position.validated()

    def _continued(self, period: int) -> Period:
        """`period`, counted from the start of the first run and not of this one."""
        return Period(period, lambda step: (step + self.done) % period)

    def _after_step(self, step: int) -> int:
        """Runs on every rank where the trainer asks whether to save. The answer is always no."""
        accumulation = self.args.grad_accumulation_steps
        iteration = step + self.done
        updated = step % accumulation == 0
        self.reports.stepped(iteration)
        if updated:
            self.position.updated(iteration)
        self.stopped = updated and self.cluster.stopping and iteration < self.args.iters
        until_save = -iteration % int(self.args.steps_per_save)
        if until_save == 0:
            self.output.save_weights(iteration)
            self.saved = self.position.iteration
        # At the last update before a save or the end: a later forward pass may change buffers.
        if updated and min(until_save, self.args.iters - iteration) < accumulation:
            self.checkpointer.save()
        if self.stopped or iteration == self.args.iters:
            raise Finished
        return 1  # The remainder of `step % steps_per_save`: the trainer saves only at 0.


def _agree_on_settings(
    cluster: Cluster, args: Any, settings: Settings, has_validation: bool
) -> Sequence[int] | None:
    """All ranks: refuse settings that are wrong or differ. Returns each rank's rows of a batch."""
    rows = None
    with cluster.together(_STARTING):
        keep = settings.keep_checkpoints
        if not isinstance(keep, int) or keep < 0:
            raise ValueError(f"keep_checkpoints must be 0 or more, not {keep!r}.")
        if args.steps_per_save < 1 or args.grad_accumulation_steps < 1:
            raise ValueError("steps_per_save and grad_accumulation_steps must be at least 1.")
        if settings.keep_best and not (has_validation and args.val_batches):
            raise ValueError("keep_best needs validation. Add validation data and val_batches.")
        if settings.row_shares is not None:
            rows = rows_by_rank(args.batch_size, cluster.size, settings.row_shares)
    facts = {name: getattr(args, name) for name in _SHARED_ARGS} | asdict(settings)
    del facts["model_name"]  # Each rank may have the model in another folder.
    cluster.agree(_STARTING, facts | {"row_shares": rows, "having validation data": has_validation})
    return rows
