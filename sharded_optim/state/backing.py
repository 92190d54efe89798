"""Where a bucket's masters, moments and gradients lie between uses."""

import contextlib
from collections.abc import Sequence
from typing import Any

import mlx.core as mx


class Backing:
    """Holds arrays as they are, in memory. A subclass puts them elsewhere.

    `put` gives a handle, which the store keeps, and `get` gives the array back. What is put comes
    in *rounds*: a backing that needs the values evaluates one round after another, so that they
    are never all in memory.
    """

    # Whether a handle is the array itself, which `mx.compile` can then capture.
    holds_arrays = True

    def put(self, array: mx.array) -> Any:
        return array

    def get(self, handle: Any) -> mx.array:
        """For compute to use."""
        array: mx.array = handle
        return array

    def get_to_send(self, handle: Any) -> mx.array:
        """For a transfer to use, which may wait for it as compute must not."""
        return self.get(handle)

    def preparing_to_send(self) -> contextlib.AbstractContextManager[object]:
        """Around any cast of what `get_to_send` gave."""
        return contextlib.nullcontext()

    def end_round(self, also: Sequence[mx.array] = ()) -> None:
        """`also` is all else that must be computed before this round's inputs can be freed."""

    def start_rounds(self) -> None:
        """The rounds that have ended may be evaluated now: the ranks have agreed on them."""
