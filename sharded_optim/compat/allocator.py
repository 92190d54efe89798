"""Holding MLX's buffer cache within a budget.

A GPU's cache keeps freed buffers until they and the live ones reach MLX's memory limit, which is
nearly the whole machine. Under a lower limit it drops them sooner. If live arrays alone pass that
limit, nothing fails: MLX only stops queueing ahead.
"""

import weakref

import mlx.core as mx

# The budgets in force. They add up, since fake ranks and several optimizers share one allocator.
_budgets: list[int] = []
_limit_before = 0


class MemoryLimit:
    """A budget that is in force until `lift`, the end of a `with`, or until it is collected.

    On a CPU it does nothing, since the cache is small there.
    """

    def __init__(self, budget: int | None) -> None:
        limited = budget if mx.default_device().type == mx.gpu else None
        if limited:
            _add(limited)
        self.lift = weakref.finalize(self, _remove, limited)
        self.lift.atexit = False

    def __enter__(self) -> None: ...

    def __exit__(self, *_: object) -> None:
        self.lift()


def _add(budget: int) -> None:
    global _limit_before
    is_first = not _budgets
    _budgets.append(budget)
    if is_first:
        _limit_before = mx.set_memory_limit(budget)
    _apply()
    mx.clear_cache()


def _remove(budget: int | None) -> None:
    if budget:
        _budgets.remove(budget)
        _apply()


def _apply() -> None:
    mx.set_memory_limit(min(sum(_budgets), _limit_before) if _budgets else _limit_before)
