"""Using mlx-lm's set-up and its trainer for their arithmetic, with all else left to the caller."""

import contextlib
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

from mlx.nn import Module
from mlx.optimizers import Optimizer
from mlx_lm import lora
from mlx_lm.tuner import trainer
from mlx_lm.tuner.callbacks import TrainingCallback

from sharded_lm.compat.reuse import rebound, varied
from sharded_lm.compat.saves import NEVER
from sharded_optim.integration import CompileOff


def set_up(model: Module, args: SimpleNamespace, quiet: bool = False) -> dict[str, Any]:
    """Freeze the model or add its adapters, as `mlx_lm.lora` does. Returns the trainer's keywords.

    mlx-lm has no function that does only this. Nothing is written, and no start file is loaded.
    """
    keywords: dict[str, Any] = {}
    skipped = ["save_config"]
    if quiet:
        skipped += ["print_lora_run_header", "print_trainable_parameters"]
    train_model = rebound(
        lora.train_model, train=keywords.update, **dict.fromkeys(skipped, lambda *_: None)
    )
    with tempfile.TemporaryDirectory() as scratch:
        train_model(varied(args, adapter_path=scratch, resume_adapter_file=None), model, [], [])
    return keywords


class Stepped(NamedTuple):
    """The trainer's figures for one step: the mean of the ranks' losses, and all their targets."""

    loss: float
    targets: int
    seconds: float


class _Finished(Exception):
    """Leaves the trainer before its final save, which would write placeholders."""


@dataclass(frozen=True)
class Trainer:
    """mlx-lm's `train`, told never to validate or save, and to report every step."""

    model: Module
    optimizer: Optimizer
    args: trainer.TrainingArgs
    loss: Callable[..., Any]

    def take(
        self, batches: Iterable[tuple[Any, bool]], passes: int, hear: Callable[[Stepped], None]
    ) -> None:
        """A step for each batch, and an update after every `passes` steps.

        Each comes with whether its step may be compiled. The next is asked for once the last step
        has been evaluated and heard of.
        """

        def iterate_batches(**_: Any) -> Iterator[Any]:
            for batch, compiles in batches:
                if not compiles:
                    for_this_step.callback(CompileOff().end)
                yield batch
                for_this_step.close()
            raise _Finished

        args = replace(
            self.args,
            iters=sys.maxsize - 1,
            grad_accumulation_steps=passes,
            grad_checkpoint=False,
            steps_per_report=1,
            steps_per_save=NEVER,
        )
        with contextlib.suppress(_Finished), contextlib.ExitStack() as for_this_step:
            trainer.train(
                model=self.model,
                optimizer=self.optimizer,
                train_dataset=None,
                args=args,
                loss=self.loss,
                iterate_batches=iterate_batches,
                training_callback=_Ear(hear),
            )


class _Ear(TrainingCallback):
    def __init__(self, hear: Callable[[Stepped], None]) -> None:
        self._hear = hear

    def on_train_loss_report(self, train_info: dict[str, Any]) -> None:
        seconds = 1 / train_info["iterations_per_second"]
        targets = round(train_info["tokens_per_second"] * seconds)
        self._hear(Stepped(train_info["train_loss"], targets, seconds))
