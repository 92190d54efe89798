"""Calling mlx-lm's own functions with some of their helpers replaced, for that call only."""

from types import FunctionType, SimpleNamespace
from typing import Any


def upstream_changed(how: str) -> ValueError:
    return ValueError(
        f"In this mlx-lm, {how}. Upgrade sharded-optim, or install an earlier mlx-lm."
    )


def rebound(function: Any, **names: Any) -> Any:
    """One of mlx-lm's functions, seeing `names` for some globals. mlx-lm itself is unchanged."""
    for name in names.keys() - set(function.__code__.co_names):
        raise upstream_changed(f"{function.__name__} no longer uses `{name}`")
    return FunctionType(
        function.__code__, function.__globals__ | names, None, function.__defaults__
    )


def varied(namespace: Any, **names: Any) -> SimpleNamespace:
    """A copy of a module or of the options, with `names` changed."""
    return SimpleNamespace(**vars(namespace) | names)
