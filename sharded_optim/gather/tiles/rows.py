"""Whether a block's call is cut by rows, and which of its arguments have rows."""

import mlx.core as mx

from ...compat.arrays import is_float
from ...compat.transforms import Arrays
from ...plan.buckets import Plan
from ..functional.call import Call
from ..known import treats_rows_alone
from .running import Cuts
from .trial import Trials

_NOT_KNOWN = "its rows may affect each other. If they do not, set tile_tokens yourself"


def _tokens_in_a_row(x: mx.array) -> int:
    return x.shape[1] if x.ndim > 2 else 1


def cut_by_rows(inputs: Arrays, first: int, tile_tokens: int) -> Cuts:
    """`inputs[first]` is the block's input, with the batch's rows on its first axis."""
    x = inputs[first]
    by_row = frozenset(i for i, array in enumerate(inputs) if i == first or _has_rows(array, x))
    return Cuts.evenly(0, x.shape[0], max(1, tile_tokens // _tokens_in_a_row(x)), by_row)


def why_not_by_rows(
    call: Call, inputs: Arrays, weights: Arrays, cuts: Cuts, plan: Plan, trials: Trials
) -> str:
    """Empty if the call may be cut so."""
    block, *_ = call.module.modules
    if treats_rows_alone(block) and not any(_is_unclear(inputs[i], inputs) for i in cuts.inputs):
        return ""
    if not plan.user_set_tiles:
        return _NOT_KNOWN
    return trials.why_not(call, inputs, weights, cuts)


def _is_unclear(array: mx.array, inputs: Arrays) -> bool:
    """Whether its first axis may have the batch's size by chance, as a mask for each head has."""
    x = next(filter(is_float, inputs))
    tokens = _tokens_in_a_row(x)
    return array.shape != x.shape and array.shape[1:] in ((), (tokens, tokens))


def _has_rows(array: mx.array, x: mx.array) -> bool:
    """Whether its first axis is the batch's."""
    if array.ndim == 0 or array.shape[0] != x.shape[0]:
        return False
    # In a batch with as many rows as tokens, these have the tokens on their first axis: a mask
    # that all rows share, and a column with a factor for each position.
    tokens = _tokens_in_a_row(x)
    return x.ndim < 3 or array.shape not in ((tokens, tokens), (tokens, 1))
