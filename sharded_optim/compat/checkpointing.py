"""Recognizing the wrapper with which trainers put a class's calls under `mx.checkpoint`.

Tiles compute a block again in backward themselves. Under that wrapper they would do so a second
time, with new dropout masks, and one micro-batch at a time.
"""

from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

_OUTER_NAMES = {"mx", "checkpoint", "trainable_parameters"}
_INNER_NAMES = ("update",)


def checkpointed_by(method: object) -> Callable[..., Any] | None:
    """What `method` calls, if it does nothing but call that under `mx.checkpoint`."""
    declared: Callable[..., Any] | None = getattr(method, "recomputes", None)
    if declared:
        return declared
    if not isinstance(method, FunctionType) or len(method.__closure__ or ()) != 1:
        return None
    inner = [code.co_names for code in method.__code__.co_consts if isinstance(code, CodeType)]
    if set(method.__code__.co_names) != _OUTER_NAMES or inner != [_INNER_NAMES]:
        return None
    (cell,) = method.__closure__ or ()
    wrapped = cell.cell_contents
    return wrapped if isinstance(wrapped, FunctionType) else None


def without_checkpoints(method: Callable[..., Any]) -> Callable[..., Any]:
    while wrapped := checkpointed_by(method):
        method = wrapped
    return method
