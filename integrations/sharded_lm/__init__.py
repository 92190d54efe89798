"""sharded-optim for mlx-lm: `train` and `loss`, and the `lora`, `plan` and `fuse` commands."""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sharded_lm.head.loss import loss
    from sharded_lm.training.train import train

__all__ = ["loss", "train"]
_PLACES = {"loss": "sharded_lm.head.loss:loss", "train": "sharded_lm.training.train:train"}


def __getattr__(name: str) -> Any:
    # Every ShardedOptimizer imports `compat.saves`, and importing mlx-lm takes seconds.
    if name in _PLACES:
        return pkgutil.resolve_name(_PLACES[name])
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
