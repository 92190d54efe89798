"""`sharded_lm.train`: mlx-lm's own trainer, with streamed saves and exact resume around it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
from mlx.nn import Module
from mlx.optimizers import Optimizer
from mlx_lm.tuner import trainer
from mlx_lm.tuner.callbacks import TrainingCallback

from sharded_lm.compat.attention import attention_that_trains
from sharded_lm.compat.recomputation import recomputing
from sharded_lm.compat.recurrence import recurrence_that_fits
from sharded_lm.rows.split import Tokenized
from sharded_lm.training import folder
from sharded_lm.training.plain import textbook_keywords
from sharded_lm.training.run import Run, Settings, is_usual
from sharded_optim import ShardedOptimizer
from sharded_optim.integration import Handle, warn


def train(
    model: Module,
    optimizer: Optimizer,
    train_dataset: Any,
    val_dataset: Any = None,
    args: trainer.TrainingArgs | None = None,
    loss: Callable[..., Any] = trainer.default_loss,
    iterate_batches: Callable[..., Iterator[Any]] = trainer.iterate_batches,
    training_callback: TrainingCallback | None = None,
    *,
    resume: bool = False,
    keep_checkpoints: int = 2,
    keep_best: bool = False,
    row_shares: Sequence[float] | None = None,
) -> None:
    """Call `mlx_lm.tuner.trainer.train`, on every rank, and do its saving for it.

    With the usual loss and batches, an update's loss is the mean over all its rows' targets. With a
    loss or `iterate_batches` of your own, batches are taken as they come.

    Checkpoints, `adapter_config.json` and `metrics.jsonl` go beside `args.adapter_file` on rank 0.
    After SIGTERM or Ctrl-C on any rank, all save at the next update and raise `SystemExit(0)`.

    Args:
        resume: Continue from the newest whole checkpoint there. `args.iters` is the total.
        keep_checkpoints: How many checkpoints to keep. 0 writes none.
        keep_best: Keep the weights with the lowest validation loss in `best/`.
        row_shares: Each rank's part of the work. It does not change the result.
    """
    args = args or trainer.TrainingArgs()
    stock: dict[str, Any] = {"model": model, "optimizer": optimizer, "args": args, "loss": loss}
    stock |= {"train_dataset": train_dataset, "val_dataset": val_dataset}
    stock |= {"iterate_batches": iterate_batches, "training_callback": training_callback}
    weights = folder.weights_path(args.adapter_file)
    with contextlib.ExitStack() as held:
        sharded = isinstance(optimizer, ShardedOptimizer)
        held.enter_context(attention_that_trains(model, args.max_seq_length, sharded))
        if not isinstance(optimizer, ShardedOptimizer):
            ours = {"resume": resume, "keep_best": keep_best, "row_shares": row_shares}
            for name in filter(ours.get, ours):
                raise ValueError(f"{name} needs a ShardedOptimizer. Wrap yours; stage=1 will do.")
            if mx.distributed.init().rank() == 0:
                held.enter_context(folder.claimed(weights.parent))
                folder.set_earlier_run_aside(weights)
                folder.write_adapter_config(model, weights)
            if is_usual(stock):
                stock |= textbook_keywords(args)
            if args.grad_checkpoint:
                held.enter_context(recomputing(model))
            stock["args"] = replace(args, grad_checkpoint=False)
            trainer.train(**stock)
            return
        held.enter_context(recurrence_that_fits(model, sharded=True))
        cluster = Handle(optimizer).cluster
        with cluster.together("claiming the output folder"):
            if cluster.rank == 0:
                held.enter_context(folder.claimed(weights.parent))
        train_rows = Tokenized(train_dataset, args.max_seq_length)
        splits = train_rows, Tokenized(val_dataset, args.max_seq_length)
        run = Run(stock, splits, Settings(resume, keep_checkpoints, keep_best, row_shares))
        run(lambda: folder.write_adapter_config(model, weights), on_no_update=warn)
