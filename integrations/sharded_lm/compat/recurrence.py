"""Standing in for the loop with which mlx-lm trains the gated delta rule, as in Qwen3.5.

That loop keeps a state for every token. Every model file reaches it by one name,
`gated_delta.gated_delta_ops`, which holds our function for the length of a run.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from mlx.nn import Module

from sharded_lm.compat import delta_proofs, delta_rule
from sharded_lm.compat.delta_proofs import Rule
from sharded_optim.integration import warn

_MODULE = "mlx_lm.models.gated_delta"


class _Replacement:
    """Runs may nest or overlap in threads. The first swaps the function, the last undoes that."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runs = 0
        self._original: Any = None

    @contextlib.contextmanager
    def held(self, upstream: Any) -> Iterator[None]:
        with self._lock:
            if not self._runs:
                self._original = upstream.gated_delta_ops
                upstream.gated_delta_ops = _in_place_of(self._original)
            self._runs += 1
        try:
            yield
        finally:
            with self._lock:
                self._runs -= 1
                if not self._runs:
                    upstream.gated_delta_ops = self._original


_replacement = _Replacement()


def recurrence_that_fits(model: Module, sharded: bool) -> contextlib.AbstractContextManager[object]:
    """Around a run, or the planner's trace of it. A run that is not `sharded` stays mlx-lm's own.

    Enter it outside `mx.compile`, since the first use evaluates a trial.
    """
    upstream = sys.modules.get(_MODULE)
    if not sharded or not hasattr(upstream, "gated_delta_ops"):
        return contextlib.nullcontext()
    # Every layer of this rule has a parameter of that name.
    if not any("A_log" in module for module in model.modules()):
        return contextlib.nullcontext()
    return _replacement.held(upstream)


def _in_place_of(original: Rule) -> Rule:
    if not delta_proofs.loops_over_tokens(original):
        return original
    if not delta_proofs.chunks_match(original):
        warn(
            "This mlx-lm's gated delta rule is not the one that we know, so recurrent layers train "
            "with its own loop, which needs far more memory. Upgrade sharded-optim."
        )
        return original
    return delta_rule.in_spans
