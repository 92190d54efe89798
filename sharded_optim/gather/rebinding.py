"""What may be put in a sharded weight's place: its present placeholder, and nothing else."""

from collections.abc import Mapping
from typing import Any

import mlx.core as mx

from ..compat.arrays import identity, same_buffer
from ..compat.history import History
from ..compat.transforms import from_compile, in_backward
from ..layout.units import Param

_COPIES = {"Copy", "StopGradient"}


def refusal(what: str) -> ValueError:
    return ValueError(
        f"{what} is sharded, so it cannot be loaded or changed here: the model holds only its "
        "placeholder, which is valid until the next update. Do that inside "
        "`with optimizer.gathered():`, before you wrap the optimizer, or in your optimizer's "
        "`apply_single`. See docs/recipes.md."
    )


def check_rebinding(old: Mapping[Param, mx.array], new: Mapping[Param, Any]) -> None:
    """Raise unless each of `new` is what `old` holds, passed through at most a transform."""
    for param, value in new.items():
        like = getattr(value, "shape", None), getattr(value, "dtype", None)
        if like != (old[param].shape, old[param].dtype):
            raise refusal(param.name)
    changed = [param for param, value in new.items() if identity(value) != identity(old[param])]
    # In backward, `mx.checkpoint` runs again a function that was checked in forward.
    if not changed or in_backward():
        return
    history = History([array for param in changed for array in (new[param], old[param])])
    for param, given, held in zip(changed, history.names[::2], history.names[1::2]):
        # A model that is an argument of a transform holds that transform's copies itself.
        held = _copied_from(history, held)
        given = _copied_from(history, given)
        node = history.makers.get(given)
        if given != held and node and node.kind == "AsType":
            given = _copied_from(history, node.inputs[0])  # `mx.array(placeholder)`
        if given == held:
            continue
        # A transform's copy of an evaluated array has no history, but it has the same buffer.
        pair = [new[param], old[param]]
        if given in history.makers or from_compile(pair) or not same_buffer(*pair):
            raise refusal(param.name)


def _copied_from(history: History, name: str) -> str:
    while (node := history.makers.get(name)) and node.kind in _COPIES:
        name = node.inputs[0]
    return name
