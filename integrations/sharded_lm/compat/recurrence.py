"""Standing in for the loop with which mlx-lm trains the gated delta rule, as in Qwen3.5.

That loop keeps a state for every token. Every model file reaches it by one name,
`gated_delta.gated_delta_ops`, which holds our function for the length of a run.
"""

import contextlib
import sys
from functools import partial

from mlx.nn import Module

from sharded_lm.compat import delta_proofs, delta_rule
from sharded_lm.compat.delta_proofs import Rule
from sharded_lm.compat.standing_in import standing_in
from sharded_optim.integration import warn

_MODULE = "mlx_lm.models.gated_delta"


def recurrence_that_fits(
    model: Module, sharded: bool, sketch: bool = False
) -> contextlib.AbstractContextManager[object]:
    """Around a run, or the planner's trace of it. A run that is not `sharded` stays mlx-lm's own.

    Enter it outside `mx.compile`, since the first use evaluates a trial.
    """
    upstream = sys.modules.get(_MODULE)
    if not sharded or upstream is None or not hasattr(upstream, "gated_delta_ops"):
        return contextlib.nullcontext()
    if not has_delta_rule(model):
        return contextlib.nullcontext()
    return standing_in(upstream, "gated_delta_ops", partial(_in_place_of, sketch))


def has_delta_rule(model: Module) -> bool:
    # Every layer of this rule has a parameter of that name.
    return _MODULE in sys.modules and any("A_log" in module for module in model.modules())


def _in_place_of(sketch: bool, original: Rule) -> Rule:
    if not delta_proofs.loops_over_tokens(original):
        return original
    if not delta_proofs.chunks_match(original):
        warn(
            "This mlx-lm's gated delta rule is not the one that we know, so recurrent layers train "
            "with its own loop, which needs far more memory. Upgrade sharded-optim."
        )
        return original
    return partial(delta_rule.in_spans, sketch=True) if sketch else delta_rule.in_spans
