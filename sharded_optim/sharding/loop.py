"""Taking in what a training loop hands over or has changed: gradients, weights and state."""

from typing import Any

import mlx.core as mx
from mlx.nn import Module

from ..compat.transforms import Unmapped, from_compile, listening_tuple, tracing
from ..gather.rebinding import check_rebinding
from ..layout.units import Param, flatten
from ..plan.buckets import Plan
from ..plan.rules import STATE_KEY, inner_states
from ..state.integrity import FOR_UPDATE, Harm, uninterrupted
from .lifecycle import Sharding

_ASSIGNING = "assigning optimizer.state"


@uninterrupted("the update")
def update(sharding: Sharding, gradients: Any, parameters: Any = None) -> None:
    """`parameters` are the weights to start from, if not the model's own."""
    parts, sync = sharding.parts, sharding.sync
    sharding.check_usable("An update")
    if not tracing():
        sharding.cluster.drain()  # With backward evaluated, the loop's own graph is quick to read.
        if parts.proxies:
            parts.proxies.engine.settle()  # A loss that used no weight has left its pass open.
    elif not sync.compiling and from_compile(list(flatten(gradients).values())):
        _refuse_uncaptured(sharding.model)
        return
    error: Exception | None = None
    try:
        if objection := sharding.status.integrity.objection("An update", FOR_UPDATE):
            raise objection
        parts.check_model()
        follow_state(sharding)
        weights = {} if parameters is None else _residents_in(parameters, parts.plan)
        accepted = parts.update.accept(gradients)
    except (ValueError, RuntimeError) as found:
        error = found
    if not sync.admits_update(error, parts.plan.stage):
        parts.update.discard()
        return
    sync.attention.read(list(accepted.values()))
    with parts.partial_update.updating(sync.compiling):
        for param, weight in weights.items():
            param.write(weight)
        parts.update(accepted)


def follow_state(sharding: Sharding) -> None:
    """Take in what a loop has done to the dict that `optimizer.state` gave it."""
    if sharding.state.get(STATE_KEY) is not sharding.ours and tracing():
        raise ValueError(f"optimizer.state has lost its {STATE_KEY!r}. Leave that entry alone.")
    sharding.state[STATE_KEY] = sharding.ours
    for plain in sharding.parts.plain_states:
        plain.follow()


def replace_state(sharding: Sharding, state: dict[str, Any]) -> None:
    """All ranks: `optimizer.state = state`, with a plain optimizer's or a copy of ours."""
    sharding.settle("Assigning optimizer.state", gathered_too=True)
    plain_states = sharding.parts.plain_states
    with sharding.cluster.together(_ASSIGNING):
        given = dict(inner_states(sharding.optimizer, state))
        changes = {plain: plain.read(given[plain.optimizer]) for plain in plain_states}
    with uninterrupted(_ASSIGNING), sharding.status.integrity.changing(_ASSIGNING, Harm.STATE):
        for plain in plain_states:
            plain.assign(given.pop(plain.optimizer), changes[plain])
        for optimizer, own in given.items():  # These hold their whole state themselves.
            held = optimizer.state
            new = {k: v for k, v in held.items() if isinstance(v, mx.array | Unmapped)}
            new |= {k: v for k, v in own.items() if k != STATE_KEY}
            held.clear()
            held.update(new)
            optimizer.state = held


def _residents_in(parameters: Any, plan: Plan) -> dict[Param, mx.array]:
    """The real weights among `parameters`. The rest must be the model's own placeholders."""
    given = flatten(parameters)
    found = {p: given[p.name] for b in plan.trainable for p in b.params if p.name in given}
    for param, value in found.items():
        if value.shape != param.read().shape:
            raise ValueError(
                f"apply_gradients was given a {param.name} that is not the wrapped model's. "
                "Pass model.trainable_parameters(), and change weights inside gathered()."
            )
    sharded = {param: found.pop(param) for param in plan.placeholders if param in found}
    check_rebinding({param: param.read() for param in sharded}, sharded)
    return found


def _refuse_uncaptured(model: Module) -> None:
    """At stage 1 the model holds none of our state, so a step cannot do without ours."""

    def raise_after_call(_: mx.array) -> None:
        if not tracing():
            raise RuntimeError(
                "The compiled step does not capture optimizer.state, so no update was applied. "
                "Compile it with inputs=state and outputs=state, where "
                "state = [model.state, optimizer.state]."
            )

    # Raising here, inside the trace, would leave the model's weights with no values.
    model[STATE_KEY] = listening_tuple(raise_after_call)([mx.array(0)])
