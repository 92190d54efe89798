"""What may be put in a sharded weight's place: its present placeholder, and nothing else."""

import re
from collections.abc import Mapping
from typing import Any

import mlx.core as mx

from ..compat.arrays import identity, same_buffer
from ..compat.history import History
from ..compat.transforms import from_compile, in_backward
from ..layout.units import Param

# A transform's copies, a stopped gradient, and `mx.array(placeholder)`.
_HARMLESS = re.compile(r"((Copy|StopGradient) )*(AsType )?((Copy|StopGradient) )*")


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
    history = History([new[param] for param in changed], [old[param] for param in changed])
    for param, name, source in zip(changed, history.names, history.known):
        path = ""
        while name != source and (node := history.makers.get(name)) and len(node.inputs) == 1:
            name, path = node.inputs[0], f"{path}{node.kind} "
        # A transform's copy of an evaluated array has no history, but it has the same buffer.
        leaf = name not in history.makers and not from_compile([new[param], old[param]])
        if not _HARMLESS.fullmatch(path):
            raise refusal(param.name)
        if name != source and not (leaf and same_buffer(new[param], old[param])):
            raise refusal(param.name)
