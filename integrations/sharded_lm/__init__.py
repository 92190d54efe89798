"""sharded-optim for mlx-lm: `train`, the losses, and the commands, such as `lora` and `plan`."""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sharded_lm.head.loss import loss
    from sharded_lm.head.per_token import token_kl, token_logprobs
    from sharded_lm.training.train import train

__all__ = ["loss", "token_kl", "token_logprobs", "train"]
_PLACES = {
    "loss": "sharded_lm.head.loss:loss",
    "token_kl": "sharded_lm.head.per_token:token_kl",
    "token_logprobs": "sharded_lm.head.per_token:token_logprobs",
    "train": "sharded_lm.training.train:train",
}


def __getattr__(name: str) -> Any:
    # Every ShardedOptimizer imports `compat.saves`, and importing mlx-lm takes seconds.
    if name in _PLACES:
        return pkgutil.resolve_name(_PLACES[name])
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
