"""One run of mlx-lm's trainer with a sharded optimizer, and all that we do around it."""

import contextlib
import hashlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from mlx_lm.tuner import trainer

from sharded_lm.compat.adapters import merged
from sharded_lm.compat.console import stock_display_off
from sharded_lm.compat.recomputation import recomputing
from sharded_lm.compat.trainer import Trainer
from sharded_lm.head.split import why_not_together
from sharded_lm.inputs.checks import check_row_shares
from sharded_lm.objectives.base import Objective
from sharded_lm.objectives.dpo import AT_THE_START, Dpo
from sharded_lm.objectives.sft import Sft
from sharded_lm.planning.set_up import Choice
from sharded_lm.planning.whole_run import wear_warning
from sharded_lm.rows import order
from sharded_lm.rows.layout import Layout
from sharded_lm.rows.split import Rows
from sharded_lm.training import display
from sharded_lm.training.batcher import Batcher, layout_without_a_plan
from sharded_lm.training.batches import USUAL_LOSSES, BatchFeed
from sharded_lm.training.checkpointer import Checkpointer
from sharded_lm.training.departure import telling_what_is_safe
from sharded_lm.training.expected import Expected
from sharded_lm.training.feed import Feed, Pass, RowFeed
from sharded_lm.training.lower import LowerOutputs
from sharded_lm.training.metrics import Metrics
from sharded_lm.training.output import Output
from sharded_lm.training.position import Position
from sharded_lm.training.reference import Reference, digest_of_start
from sharded_lm.training.reports import Reports
from sharded_lm.training.schedule import Schedule
from sharded_lm.training.signals import stopping_gently
from sharded_lm.training.steering import Steering
from sharded_optim.integration import Cluster, Handle

_STARTING = "starting to train"
_SHARED_ARGS = (
    "batch_size",
    "iters",
    "val_batches",
    "steps_per_report",
    "steps_per_eval",
    "steps_per_save",
    "max_seq_length",
    "grad_checkpoint",
    "grad_accumulation_steps",
)


@dataclass(frozen=True)
class Settings:
    """The options that we add to the trainer's. `sharded_lm.train` documents the first four."""

    resume: bool
    keep_checkpoints: int
    keep_best: bool
    row_shares: Sequence[float] | None
    # Under `epochs`: the rows after which the run ends.
    most_rows: int | None = None
    # For the plot's title.
    model_name: str | None = None
    # Whether the main weights file has the adapters merged into their layers.
    merges: bool = False
    # None if there is no plan.
    choice: Choice | None = None
    offload_dir: str | None = None
    validates_result: bool = False
    # A hash of the model's config, which is part of DPO's reference.
    config_sha256: str = ""


def is_usual(stock: dict[str, Any]) -> bool:
    """Whether the trainer's keywords leave the loss and the batches to us."""
    return stock["loss"] in USUAL_LOSSES and stock["iterate_batches"] is trainer.iterate_batches


class Run:
    """Every method is for all ranks. `stock` holds the trainer's keywords.

    A run begins (afresh, or from a checkpoint), trains until its last iteration or a signal, and
    ends with a save. The trainer takes the steps. Whatever else the schedule calls for is done
    while it waits for its next batch.
    """

    def __init__(
        self,
        stock: dict[str, Any],
        splits: tuple[Rows, Rows],
        settings: Settings,
        objective: Objective | None = None,
    ) -> None:
        self.stock, self.splits, self.settings = stock, splits, settings
        self.model, self.optimizer = stock["model"], stock["optimizer"]
        self.args = args = stock["args"]
        self.handle = Handle(self.optimizer)
        self.cluster = cluster = self.handle.cluster
        self.validates = bool(stock["val_dataset"]) and (
            args.val_batches == -1 or args.val_batches > 0
        )
        _agree_on_settings(cluster, stock, splits, settings, self.validates)
        self.batcher = Batcher(self.model, cluster, objective or Sft(), self._layout())
        self.position = Position(cluster, args, splits[0], settings.most_rows)
        self.output = Output(self.optimizer, args.adapter_file, settings.keep_checkpoints)
        if settings.merges:
            self.output.merged = merged(self.model)
        self._start = None
        if isinstance(objective, Dpo):
            self._start = digest_of_start(self.handle, settings.config_sha256)
        self.checkpointer = Checkpointer(
            self.handle, self.model, self.output, self.position, self._start
        )
        self._valid_digest = None
        if settings.keep_best and cluster.rank == 0:
            self._valid_digest = self._digest_of_validation()
        micro_batches = args.grad_accumulation_steps
        if is_usual(stock):
            micro_batches = math.ceil(
                args.batch_size * micro_batches / sum(self.batcher.layout.rows)
            )
        self.fold = self._fold_size(
            settings.choice.set_up.fold if settings.choice else micro_batches
        )
        # The gradient passes of a usual update.
        self.passes = (
            settings.choice.passes if settings.choice else math.ceil(micro_batches / self.fold)
        )
        # The iteration whose weights were last saved.
        self.saved: int | None = None
        # Whether a signal has ended the run early.
        self.stopped = False
        # The ids of the blocks that the present pass does not compute again.
        self._kept: set[int] = set()

    def __call__(
        self,
        write_config: Callable[[], None],
        on_no_update: Callable[[str], None],
        start: str | None = None,
    ) -> None:
        """Rank 0 calls `write_config` once the folder is ours. The file `start` was loaded."""
        output = self.output
        saves = f"a checkpoint in {output.checkpoints}" if output.keep else str(output.weights)
        with display.showing_progress(), stopping_gently(self.cluster, saves), self._sparing():
            schedule = self._begin(start)
            with telling_what_is_safe(self.cluster, self.checkpointer.what_is_safe):
                output.label_with(write_config, last=max(schedule.done, schedule.last))
                self.metrics = Metrics(self.cluster, output.folder, schedule.done, self._title())
                if schedule.iterations:
                    keys = "Ctrl-C, even on mlx.launch," if self.cluster.size > 1 else "Ctrl-C"
                    display.say("note", f"{keys} saves {saves} and then stops")
                    self._train(schedule)
                if self.args.iters > 0 and not self.stopped and not self.optimizer.step.item():
                    on_no_update(self._why_no_update())
                self._end()

    def _layout(self) -> Layout:
        choice, handle = self.settings.choice, self.handle
        layout = replace(
            layout_without_a_plan(self.model, self.cluster, self.args, self.settings.row_shares),
            may_split=not (handle.has_placeholders or handle.moves_in_each_pass()),
        )
        return choice.applied_to(layout) if choice else layout

    @contextlib.contextmanager
    def _sparing(self) -> Iterator[None]:
        choice, batcher = self.settings.choice, self.batcher
        with contextlib.ExitStack() as held:
            if is_usual(self.stock):
                held.enter_context(batcher.sparing())
            if choice or self.args.grad_checkpoint:
                held.enter_context(recomputing(self.model, self._kept))
            if choice and choice.lower_blocks:
                given = choice.lower_blocks, self.settings.offload_dir, held
                batcher.lower = LowerOutputs(self.model, self.cluster, *given)
                held.callback(setattr, batcher, "lower", None)
            yield

    def _reference(self) -> Reference | None:
        """Before a checkpoint replaces the starting weights."""
        batcher, args, (train, valid) = self.batcher, self.args, self.splits
        if not (self._start and isinstance(batcher.objective, Dpo)):
            return None
        resumes = self.settings.resume and self.output.has_checkpoints()
        reference = Reference(self.cluster, self.output.folder, self._start, resumes)
        count = self.settings.most_rows or args.iters * args.batch_size
        # A checkpoint may have another seed or size of update, and so lead to other rows.
        drawn_as = [self.position.seed, args.batch_size * args.grad_accumulation_steps, len(train)]
        if resumes and reference.drawn_as != drawn_as:
            count = len(train)
        else:
            reference.drawn_as = drawn_as
        pairs = batcher.bundles(train, order.Order(self.position.seed, len(train)).drawn(count))
        pairs += batcher.bundles(valid, order.sample(len(valid), args.val_batches, args.batch_size))
        reference.cover(batcher, pairs)
        batcher.objective.reference = reference.gaps
        return reference

    def _begin(self, start: str | None) -> Schedule:
        self.output.prepare()
        reference = self._reference()
        resumed = self.output.resume() if self.settings.resume else None
        if resumed is not None:
            self.checkpointer.restore(resumed)
        else:
            if self.settings.resume:
                display.say("note", f"no checkpoint in {self.output.folder}, so starting afresh")
            self.output.start_afresh(start)
        if reference:
            reference.save()
        done, last = self.position.iteration, self.position.last_iteration()
        schedule = Schedule.of(
            self.args, done, last, self.validates, self.settings.validates_result
        )
        left = len(schedule.iterations)
        if resumed is not None:
            rest = f"{left} are left" if left else "none are left"
            display.say("load", f"resuming after iteration {done} of {last}; {rest}")
        saves = left // schedule.save_every + 1
        self.output.forecast(saves)
        self._warn_of_wear(left // schedule.accumulation, saves)
        return schedule

    def _train(self, schedule: Schedule) -> None:
        feed = self._feed(schedule)
        callback, choice = self.stock["training_callback"], self.settings.choice
        expected = Expected(choice.peaks, choice.seconds) if choice else None
        reports = Reports(self.optimizer, self.metrics, schedule, callback, expected)
        stepper = Trainer(self.model, self.optimizer, self.args, feed.loss)
        with contextlib.ExitStack() as held:
            held.callback(self.handle.count_only, 1)
            if self.cluster.rank == 0:
                held.enter_context(stock_display_off())
            # The trainer's updates all have as many passes, so another number needs another call.
            passes = self._passes(schedule, feed, reports)
            for (count, _), alike in itertools.groupby(passes, lambda taken: (taken.of, taken.era)):
                stepper.take(
                    (taken.batch() for taken in alike),
                    count,
                    lambda figures: reports.stepped(self._taken, figures),
                )
        self.optimizer.discard_gradients()
        if work := reports.work_done(self.batcher.lower.tokens_read if self.batcher.lower else 0):
            display.say("work", work)

    def _passes(self, schedule: Schedule, feed: Feed, reports: Reports) -> Iterator[Pass]:
        """The run itself. When it goes on after a pass, the trainer has taken that step."""
        for iteration in schedule.iterations:
            if (passes := feed.passes(iteration)) is None:
                return
            if schedule.validates_before(iteration):
                self._validate(feed, reports, iteration - 1)
            for self._taken in passes:
                yield self._taken
            if updated := schedule.updates_at(iteration):
                self.position.updated(iteration)
            if schedule.validates_after(iteration):
                self._validate(feed, reports, iteration)
            if feed.is_ready(iteration):
                reports.reach(iteration)
            self.stopped = updated and self.cluster.stopping and iteration < schedule.last
            if schedule.saves_at(iteration):
                self.output.save_weights(iteration)
                self.saved = self.position.iteration
            # Now, because a later forward pass may change buffers.
            if schedule.checkpoints_at(iteration):
                self.checkpointer.save()
            if self.stopped:
                return

    def _feed(self, schedule: Schedule) -> Feed:
        if not is_usual(self.stock):
            row_shares = self.settings.row_shares
            return BatchFeed(self.handle, self.stock, row_shares, schedule, self.position)
        self.handle.trust_rows_to_differ()
        settings, recomputes = self.settings, self.args.grad_checkpoint
        follows_speeds = not settings.row_shares
        steering = Steering(
            self.handle, self.batcher, settings.choice, self.fold, recomputes, follows_speeds
        )
        given = self.splits, self.args, schedule, self.position, self._kept
        return RowFeed(self.batcher, steering, *given, tiled=bool(self.handle.tile_tokens))

    def _validate(self, feed: Feed, reports: Reports, iteration: int) -> None:
        began = time.perf_counter()
        scores = AT_THE_START if self._start and not iteration else feed.validate()
        reports.validated(iteration, scores, time.perf_counter() - began)
        if self.settings.keep_best:
            self.output.keep_if_best(iteration, scores["loss"], self._valid_digest)

    def _digest_of_validation(self) -> str | None:
        """The same only where losses can be compared."""
        valid = self.splits[1]
        digest = valid.digest()
        if digest is None or not is_usual(self.stock):
            return digest
        rows = order.sample(len(valid), self.args.val_batches, self.args.batch_size)
        digest += f" {self._start} {self.batcher.objective.settings}" if self._start else ""
        return hashlib.sha256(f"{digest} {len(rows)}".encode()).hexdigest()

    def _fold_size(self, most: int) -> int:
        """How many micro-batches go through a unit together."""
        # Where nothing moves, folding would only take memory.
        if most == 1 or not self.handle.tile_tokens or not self.handle.moves_in_each_pass():
            return 1
        own = "the loss or the batches are the caller's own"
        if is_usual(self.stock):
            own = why_not_together(self.model)
        if why := next(filter(None, self.cluster.share(_STARTING, own)), ""):
            display.say("note", f"each micro-batch moves the weights again, because {why}")
            return 1
        return most

    def _warn_of_wear(self, updates: int, saves: int) -> None:
        weights, checkpoint = self.handle.file_sizes()
        each_save = 2 * weights + (checkpoint if self.output.keep else 0)
        each_update = max(
            self.cluster.share(_STARTING, self.handle.own_costs(self.passes).disk.written)
        )
        if warning := wear_warning(updates * each_update + saves * each_save):
            display.say("warning", warning)

    def _title(self) -> str:
        model = self.settings.model_name or getattr(self.model, "model_type", "a model")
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


def _agree_on_settings(
    cluster: Cluster,
    stock: dict[str, Any],
    splits: tuple[Rows, Rows],
    settings: Settings,
    validates: bool,
) -> None:
    """All ranks: refuse settings that are wrong or differ."""
    args = stock["args"]
    facts = {name: getattr(args, name) for name in _SHARED_ARGS} | asdict(settings)
    for own in ("model_name", "offload_dir", "config_sha256"):  # Each rank has its own folders.
        del facts[own]
    with cluster.together(_STARTING):
        keep = settings.keep_checkpoints
        if not isinstance(keep, int) or keep < 0:
            raise ValueError(f"keep_checkpoints must be 0 or more, not {keep!r}.")
        if min(args.steps_per_save, args.grad_accumulation_steps, args.batch_size) < 1:
            raise ValueError(
                "batch_size, steps_per_save and grad_accumulation_steps must be at least 1."
            )
        if settings.keep_best and not validates:
            raise ValueError("keep_best needs validation. Add validation data and val_batches.")
        check_row_shares(settings.row_shares, cluster.size)
        if is_usual(stock):
            if not len(splits[0]):
                raise ValueError("The training set has no rows. Add some.")
            facts["the numbers of training and validation rows"] = list(map(len, splits))
    cluster.agree(_STARTING, facts | {"having validation data": validates})
