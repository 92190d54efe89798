"""A model whose sharding was cut short holds placeholders that nothing can gather any more."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from mlx.nn import Module

from ..layout.units import Param
from .functional.blueprint import plain_class

_REFUSED = ("__call__", "parameters", "trainable_parameters", "save_weights")


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "Sharding this model was cut short, so it has lost some of its weights. Build or load the "
        "model again, with a new optimizer."
    )


@contextlib.contextmanager
def spoiled_on_failure(model: Module, params: Sequence[Param]) -> Iterator[None]:
    """If the block raises after it has taken weights, the model refuses to be run or saved."""
    try:
        yield
    except BaseException:
        if any(param.read().shape != param.shape for param in params):
            base = plain_class(model)
            kind = type(base.__name__, (base,), dict.fromkeys(_REFUSED, _refuse))
            object.__setattr__(model, "__class__", kind)
        raise


def check_unspoiled(model: Module) -> None:
    if type(model).save_weights is _refuse:
        _refuse()
