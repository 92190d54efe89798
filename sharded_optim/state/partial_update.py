"""Noticing a compiled step whose results reached the optimizer's state but not the model.

`mx.compile` puts results back in the order of the captured state, and runs our Python as it passes
ours. An interrupt there is harmless if the model comes first. If it comes later, its resident
weights stay as they were, beside new masters and moments.
"""

import contextlib
import copy
from collections.abc import Iterator

import mlx.core as mx

from ..compat.arrays import identity, same_buffer
from ..compat.transforms import from_compile
from ..plan.buckets import Plan
from .sync import StepListener


class PartialUpdateDetector(StepListener):
    """Holds one resident weight, as it was before the latest compiled update and after it."""

    def __init__(self, plan: Plan) -> None:
        resident = (p for bucket in plan.trainable if not bucket.proxied for p in bucket.params)
        self._param = min(resident, key=lambda param: param.size, default=None)
        self._model_is_later = False
        self.state = {"before": mx.zeros(0), "after": mx.zeros(0)}

    def trace_began(self) -> None:
        """`mx.compile` has put its inputs into our state, and into the model if that is first."""
        self._model_is_later = self._param is not None and not from_compile([self._param.read()])

    @contextlib.contextmanager
    def updating(self, compiling: bool) -> Iterator[None]:
        if self._param is None or not (compiling and self._model_is_later):
            yield
            return
        self.state["before"] = copy.copy(self._param.read())
        yield
        self.state["after"] = copy.copy(self._param.read())

    def model_is_behind(self) -> bool:
        if self._param is None or not self.state["before"].size:
            return False
        now = self._param.read()
        if identity(now) == identity(self.state["after"]):
            return False
        # By its buffer, since the gradient's transform has wrapped the weight in other nodes.
        before = self.state["before"]
        return same_buffer(now.reshape(-1).view(mx.uint8), before.reshape(-1).view(mx.uint8))
