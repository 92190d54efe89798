"""`optimizer.gathered()`: lending out the plain, whole model, and taking it back as it then is."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import mlx.core as mx

from ..errors import ClusterError
from ..layout.structure import Structure
from ..layout.units import Param
from ..plan.buckets import MASTER, Plan
from ..plan.choice import fit
from ..state.integrity import Harm, uninterrupted
from .lifecycle import Phase, Sharding

_ENTERING = "the start of gathered()"
_LEAVING = "the end of gathered()"


@contextlib.contextmanager
def gathered(sharding: Sharding) -> Iterator[None]:
    if sharding.phase is Phase.GATHERED:
        yield
        return
    sharding.settle("gathered()")
    placeholders = {param: param.read() for param in sharding.plan.placeholders}
    structure = None
    try:
        with uninterrupted(_ENTERING), sharding.status.integrity.changing(_ENTERING, Harm.MODEL):
            sharding.parts.restore()
            structure = Structure(sharding.model, sharding.plan.params)
            sharding.phase = Phase.GATHERED
        yield
    except GeneratorExit:
        raise  # The garbage collector, at a time that the other ranks do not know.
    except BaseException as error:
        if structure:
            _leave(sharding, structure, placeholders, error)
        raise
    _leave(sharding, structure, placeholders, None)


@uninterrupted(_LEAVING)
def _leave(
    sharding: Sharding,
    structure: Structure,
    placeholders: dict[Param, mx.array],
    error: BaseException | None,
) -> None:
    """Shard again before raising, so that all ranks are left alike whichever one failed."""
    if sharding.phase is Phase.RETIRED:
        return
    structure.restore_modules()
    failure = structure.restore_shapes() or error
    try:
        plan = _plan_after_casts(sharding, structure)
    except (ValueError, ClusterError) as refused:
        structure.undo_casts()
        plan, failure = None, failure or refused
    with sharding.moving_weights(_LEAVING):
        sharding.phase = Phase.SHARDED
        if plan:
            _move_to(sharding, plan)
        unchanged = structure.release()
        sharding.parts.shard()
        if unchanged:  # A loop that has kept the placeholders may go on using them.
            for param, placeholder in placeholders.items():
                param.write(placeholder)
    sharding.cluster.meet(_LEAVING, error=failure)


def _plan_after_casts(sharding: Sharding, structure: Structure) -> Plan | None:
    """All ranks: a new plan, if any has cast a weight."""
    cluster, old = sharding.cluster, sharding.plan
    if not any(cluster.share(_LEAVING, bool(structure.casts()))):
        return None
    cluster.agree(_LEAVING, structure.casts())
    with cluster.together(_LEAVING):
        params = [replace(param, dtype=param.read().dtype) for param in old.params]
        options: Any = sharding.options | {"stage": old.stage}
        plan = fit(params, sharding.optimizer, old.partition, options, old.budgets)
    return plan


def _move_to(sharding: Sharding, plan: Plan) -> None:
    """Follow a cast. Moments carry over, as do the masters of weights that were not cast."""
    old_moments = sharding.parts.moments
    cast = {
        new.name for new, old in zip(plan.params, sharding.plan.params) if new.dtype != old.dtype
    }
    sharding.change_plan(plan)
    sharding.parts.make_moments(load=False)
    store = sharding.parts.store
    destinations = {}
    for bucket, kinds in store.moments.items():
        for kind in (MASTER, *kinds):
            for tensor in store.layout(bucket, kind).tensors:
                if store.holds(bucket, kind) and tensor.name not in cast:
                    destinations[tensor.name] = bucket, kind, tensor
    for name, whole in old_moments.wholes():
        if name in destinations:
            mx.eval(store.write_tensor(*destinations[name], whole))
