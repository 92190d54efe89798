"""Turning `mx.compile` off, which MLX can do only for the whole process."""

import weakref

import mlx.core as mx

from .transforms import compile_is_on

# Those for whose sake it is off, if it was on before the first of them.
_in_force: "weakref.WeakSet[CompileOff]" = weakref.WeakSet()


class CompileOff:
    """It is off from now on. If it was on, the `end` of the last of these turns it on again."""

    def __init__(self) -> None:
        if _in_force or compile_is_on():
            _in_force.add(self)
        mx.disable_compile()

    def end(self) -> None:
        if self in _in_force and len(_in_force) == 1:
            mx.enable_compile()
        _in_force.discard(self)
