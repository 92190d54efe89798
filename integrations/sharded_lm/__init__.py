"""sharded-optim for mlx-lm: `sharded_lm.train`, and the `lora` and `plan` commands."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sharded_lm.training.train import train

__all__ = ["train"]


def __getattr__(name: str) -> Any:
    # Every ShardedOptimizer imports `compat.saves`, and importing mlx-lm takes seconds.
    if name == "train":
        from sharded_lm.training.train import train

        return train
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
