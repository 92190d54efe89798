"""`sharded_lm.train`: mlx-lm's own trainer, with streamed saves and exact resume around it."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
from mlx.nn import Module
from mlx.optimizers import Optimizer
from mlx_lm.tuner import trainer
from mlx_lm.tuner.callbacks import TrainingCallback

from sharded_lm.compat.adapters import merged
from sharded_lm.compat.saves import Period
from sharded_lm.training import display
from sharded_lm.training.metrics import Metrics
from sharded_lm.training.output import Output, write_adapter_config
from sharded_lm.training.position import Batches, Position
from sharded_lm.training.signals import stopping_gently
from sharded_optim import CheckpointError, ShardedOptimizer
from sharded_optim.integration import Handle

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


class _Finished(Exception):
    """Leaves the trainer before its final save, which would write placeholders."""


def train(
    model: Module,
    optimizer: Optimizer,
    train_dataset: Any,
    val_dataset: Any = None,
    args: trainer.TrainingArgs | None = None,
    loss: Callable[..., Any] = trainer.default_loss,
    iterate_batches: Batches = trainer.iterate_batches,
    training_callback: TrainingCallback | None = None,
    *,
    resume: bool = False,
    keep_checkpoints: int = 2,
) -> None:
    """Call `mlx_lm.tuner.trainer.train`, on every rank, and do its saving for it.

    Checkpoints, `adapter_config.json` and `metrics.jsonl` go beside `args.adapter_file` on rank 0.
    After SIGTERM or Ctrl-C on any rank, all save at the next update and raise `SystemExit(0)`.

    Args:
        resume: Continue from the newest whole checkpoint there. `args.iters` is the total.
        keep_checkpoints: How many checkpoints to keep. 0 writes none.
    """
    args = args or trainer.TrainingArgs()
    stock: dict[str, Any] = {"model": model, "optimizer": optimizer, "args": args, "loss": loss}
    stock |= {"train_dataset": train_dataset, "val_dataset": val_dataset}
    stock |= {"iterate_batches": iterate_batches, "training_callback": training_callback}
    if not isinstance(optimizer, ShardedOptimizer):
        if resume:
            raise ValueError("resume needs a ShardedOptimizer. Wrap yours; stage=1 will do.")
        if mx.distributed.init().rank() == 0:
            write_adapter_config(model, args.adapter_file)
        trainer.train(**stock)
        return

    def on_start() -> None:
        cluster = Handle(optimizer).cluster
        with cluster.together("writing adapter_config.json"):
            if cluster.rank == 0:
                write_adapter_config(model, args.adapter_file)

    run_trainer(stock, resume, keep_checkpoints, on_start)


def run_trainer(
    stock: dict[str, Any],
    resume: bool,
    keep_checkpoints: int,
    on_start: Callable[[], None],
    merges: bool = False,
) -> None:
    """`train`, given the trainer's keywords. `on_start` runs once the output folder is ours."""
    optimizer, args, valid_set = stock["optimizer"], stock["args"], stock["val_dataset"]
    cluster = Handle(optimizer).cluster
    with cluster.together("starting to train"):
        if not isinstance(keep_checkpoints, int) or keep_checkpoints < 0:
            raise ValueError(f"keep_checkpoints must be 0 or more, not {keep_checkpoints!r}.")
        if args.steps_per_save < 1 or args.grad_accumulation_steps < 1:
            raise ValueError("steps_per_save and grad_accumulation_steps must be at least 1.")
    facts = {name: getattr(args, name) for name in _SHARED_ARGS}
    facts |= {"resume": resume, "keep_checkpoints": keep_checkpoints}
    cluster.agree("starting to train", facts | {"having validation data": bool(valid_set)})
    position = Position(cluster, args, stock["train_dataset"], valid_set)
    job = _Run(optimizer, args, position, keep_checkpoints)
    job.output.merged = merged(stock["model"]) if merges else None
    with display.showing_progress(), stopping_gently(cluster):
        job.begin(resume)
        on_start()
        callback = stock["training_callback"]
        metrics = Metrics(optimizer, job.output.folder, job.done, callback, position.validated)
        job.call_trainer(stock | {"training_callback": metrics})
        job.end()


class _Run:
    def __init__(
        self, optimizer: ShardedOptimizer, args: Any, position: Position, keep: int
    ) -> None:
        self.optimizer, self.args, self.position = optimizer, args, position
        self.handle = Handle(optimizer)
        self.cluster, self.rates = self.handle.cluster, self.handle.fixed_rates()
        self.output = Output(optimizer, args.adapter_file, keep)
        # Iterations made by earlier runs, and the iterations last saved and last checkpointed.
        self.done = self.checkpointed = 0
        self.saved: int | None = None
        self.stopped = False

    def begin(self, resume: bool) -> None:
        self.output.prepare()
        if not resume:
            self.output.start_afresh()
        elif (extra := self.output.resume()) is None:
            display.say("note", f"no checkpoint in {self.output.folder}, so starting afresh")
        else:
            self._restore(extra)
        self.output.forecast(saves=(self.args.iters - self.done) // self.args.steps_per_save + 1)

    def call_trainer(self, keywords: dict[str, Any]) -> None:
        if self.done >= self.args.iters:
            return
        args = copy.copy(self.args)
        inner = keywords.get("iterate_batches", trainer.iterate_batches)
        args.iters -= self.done
        args.steps_per_eval = self._continued(args.steps_per_eval)
        args.steps_per_report = self._continued(args.steps_per_report)
        args.steps_per_save = Period(args.steps_per_save, self._after_step)

        def training_batches(**options: Any) -> Iterator[Any]:
            yield from self.position.batches(inner, **options)
            raise _Finished

        def batches(**options: Any) -> Iterator[Any]:
            return (training_batches if options.get("loop") else inner)(**options)

        ours: dict[str, Any] = {"args": args, "iterate_batches": batches}
        with contextlib.suppress(_Finished):
            trainer.train(**keywords | ours)
        self.optimizer.discard_gradients()

    def end(self) -> None:
        if self.saved != self.position.iteration:
            self.output.save_weights()
        self._checkpoint()
        if self.stopped:
            then = "; continue with --resume" if self.output.keep else ""
            display.say("stop", f"at iteration {self.position.iteration}{then}")
            raise SystemExit(0)

    def _continued(self, period: int) -> Period:
        return Period(period, lambda step: (step + self.done) % period)

    def _after_step(self, step: int) -> int:
        """Runs on every rank where the trainer asks whether to save. The answer is always no."""
        accumulation = self.args.grad_accumulation_steps
        iteration, updated = step + self.done, step % accumulation == 0
        if updated:
            self.position.updated(iteration)
        self.stopped = updated and self.cluster.stopping and iteration < self.args.iters
        to_save = -iteration % int(self.args.steps_per_save)
        if to_save == 0:
            self.output.save_weights(iteration)
            self.saved = self.position.iteration
        # At the last update before a save or the end: a later forward pass may change buffers.
        if updated and min(to_save, self.args.iters - iteration) < accumulation:
            self._checkpoint()
        if self.stopped or iteration == self.args.iters:
            raise _Finished
        return 1

    def _checkpoint(self) -> None:
        iteration = self.position.iteration
        if self.output.keep and iteration > self.checkpointed:
            extra = {"sharded_lm": self.position.export() | {"learning_rates": self.rates}}
            self.output.save_checkpoint(iteration, extra)
            self.checkpointed = iteration

    def _restore(self, extra: Any) -> None:
        if not isinstance(extra, dict) or "sharded_lm" not in extra:
            raise CheckpointError(
                f"The newest checkpoint in {self.output.checkpoints} was not written by sharded_lm "
                "and has no place in the data. Use optimizer.load_checkpoint, without resume."
            )
        saved = extra["sharded_lm"]
        self.position.restore(saved)
        self.done = self.checkpointed = self.position.iteration
        # A rate that the user has changed since then wins over the one in the checkpoint.
        for leaf, then, now in zip(self.handle.optimizers, saved["learning_rates"], self.rates):
            if now is not None and now != then:
                leaf.learning_rate = now
                display.say("note", f"the learning rate is now {now:g}")
        left = self.args.iters - self.done
        rest = f"the trainer counts the other {left} from 1" if left > 0 else "none are left"
        display.say("load", f"resuming after iteration {self.done} of {self.args.iters}; {rest}")
