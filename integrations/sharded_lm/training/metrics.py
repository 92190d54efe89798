"""`metrics.jsonl`: a row for each of the trainer's reports."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.tuner.callbacks import TrainingCallback

from sharded_optim import ShardedOptimizer
from sharded_optim.integration import Handle, files

_REPORTING = "writing metrics.jsonl"


def _is_up_to(line: str, iteration: int) -> bool:
    try:
        return line.endswith("\n") and json.loads(line)["iteration"] <= iteration
    except (ValueError, KeyError, TypeError):
        return False


class Metrics(TrainingCallback):
    """Passes each report on to `wrapped`, with iterations counted from the run's true start."""

    def __init__(
        self,
        optimizer: ShardedOptimizer,
        folder: Path,
        done: int,
        wrapped: TrainingCallback | None,
        after_validation: Callable[[], None],
    ) -> None:
        self.optimizer, self.cluster = optimizer, Handle(optimizer).cluster
        self.path, self.done, self.wrapped = folder / "metrics.jsonl", done, wrapped
        self.after_validation = after_validation
        with self.cluster.together(_REPORTING), files.writing(self.path):
            if self.cluster.rank == 0:
                text = self.path.read_text(errors="replace") if self.path.exists() else ""
                lines = text.splitlines(keepends=True)
                files.write_text(
                    self.path, "".join(line for line in lines if _is_up_to(line, done))
                )

    def on_train_loss_report(self, train_info: dict[str, Any]) -> None:
        info = train_info | {"iteration": train_info["iteration"] + self.done}
        row = {
            "iteration": info["iteration"],
            "loss": info["train_loss"],
            "grad_norm": self.optimizer.grad_norm.item(),
            "learning_rate": info["learning_rate"],
            "tokens_per_second": info["tokens_per_second"],
            "skipped_steps": self.optimizer.skipped_steps,
            "peak_bytes": max(self.cluster.share(_REPORTING, mx.get_peak_memory())),
        }
        with self.cluster.together(_REPORTING), files.writing(self.path):
            if self.cluster.rank == 0:
                with open(self.path, "a", encoding="utf-8") as file:
                    finite = {k: v if math.isfinite(v) else None for k, v in row.items()}
                    file.write(json.dumps(finite) + "\n")
        if self.wrapped:
            self.wrapped.on_train_loss_report(info)

    def on_val_loss_report(self, val_info: dict[str, Any]) -> None:
        if self.wrapped:
            iteration = val_info["iteration"] + self.done
            self.wrapped.on_val_loss_report(val_info | {"iteration": iteration})
        self.after_validation()
