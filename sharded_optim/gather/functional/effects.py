"""Whether a call does more than give its result. If it does, it cannot be made twice."""

import contextlib
import copy
import random
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn import Module

from ...compat.arrays import random_key
from ...compat.transforms import Arrays
from ...layout.surroundings import Surroundings
from .blueprint import Blueprint


class Impure(Exception):
    """Says why a call could give another result if it were made again, or on a copy."""


class Effects:
    """Watches one call of `module`, which is as `blueprint` has it and holds `arrays`.

    Make it just before the call. A caller that gives a second call the same random key says that
    the module `may_draw` from MLX's generator.
    """

    def __init__(
        self,
        module: Module,
        blueprint: Blueprint,
        arrays: Arrays,
        surroundings: Surroundings,
        may_draw: bool = False,
    ) -> None:
        self._module, self._blueprint, self._arrays = module, blueprint, arrays
        self._surroundings, self._may_draw = surroundings, may_draw
        self._key = random_key()
        self._key_before = copy.copy(self._key)
        self._pythons, self._numpys = random.getstate(), _numpy_state()

    def found(self) -> str:
        """After the call: its side effect, or "" if it had none."""
        if self._blueprint.changes_in(self._module, self._arrays) != []:
            return "it stores values on its modules, as BatchNorm does"
        if not self._surroundings.unchanged():
            return "it changes a global variable or a class's attribute"
        if random.getstate() != self._pythons or not _same_state(_numpy_state(), self._numpys):
            return "it draws random numbers outside MLX"
        if random_key() is not self._key and not self._may_draw:
            return "it draws random numbers, as dropout does"
        return ""

    def undo(self) -> None:
        """Put back all but the module itself."""
        self._surroundings.put_back()
        random_key()[...] = self._key_before
        random.setstate(self._pythons)
        np.random.set_state(self._numpys)

    @contextlib.contextmanager
    def forbidden(self) -> Iterator[None]:
        """Around a copy's call. After `Impure` no trace of it is left, so the module can run."""
        try:
            yield
            if effect := self.found():
                raise Impure(effect)
        except Impure:
            self.undo()
            raise


@contextlib.contextmanager
def drawing_from(key: mx.array | None) -> Iterator[None]:
    """A call that is made again inside draws what it drew from `key`, such as dropout's masks."""
    if key is None:
        yield
        return
    now = copy.copy(random_key())
    random_key()[...] = key
    try:
        yield
    finally:
        random_key()[...] = now


def _numpy_state() -> Any:
    return np.random.get_state()


def _same_state(one: Any, other: Any) -> bool:
    """Each is a name, an array of words, and the generator's position in them."""
    return bool(one[2:] == other[2:]) and one[1].tobytes() == other[1].tobytes()
