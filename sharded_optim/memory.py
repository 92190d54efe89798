"""What a plan costs each rank, in memory and in traffic, and choosing one that fits."""

import math
import os
from collections.abc import Callable
from dataclasses import astuple, dataclass

import mlx.core as mx
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.quantized import QuantizedEmbedding

from .moments import state_layouts
from .plan import Plan
from .units import Param

# Units alive at once: one in use, the next on its way, and one unit's whole gradient.
_UNITS_IN_FLIGHT = 3
# No batch is known when an optimizer is wrapped, so the rest of a budget is left for activations.
_SHARE_OF_BUDGET = 2 / 3


@dataclass(frozen=True)
class Footprint:
    """Bytes on one rank at the peak of a step, activations apart."""

    weights: int
    masters: int
    optimizer_state: int
    gradients: int
    gathered: int

    @property
    def total(self) -> int:
        return sum(astuple(self))

    @property
    def resting(self) -> int:
        """What is held between updates."""
        return self.weights + self.masters + self.optimizer_state


def _state_bytes(plan: Plan, ranks: int, model_dtype: bool = False) -> int:
    total = 0
    for bucket in plan.trainable:
        for layout in state_layouts(bucket, ranks).values():
            dtype = bucket.dtype if model_dtype else layout.tensors[0].dtype
            total += layout.shard_size * dtype.size
    return total


def footprint(plan: Plan, accumulation: int = 1) -> Footprint:
    weights = masters = gradients = 0
    for bucket in plan.buckets:
        shard, whole = bucket.layout.shard_size, bucket.layout.size
        if bucket.kept or not bucket.proxied:
            weights += bucket.gathered_bytes
        if bucket.rule is None:
            weights += shard * bucket.dtype.size if bucket.proxied else 0
            continue
        if bucket.proxied or bucket.master_dtype != bucket.dtype:
            masters += shard * bucket.master_dtype.size
        if not bucket.proxied:
            gradients += whole * bucket.dtype.size
        else:
            held = bucket.master_dtype if accumulation > 1 else bucket.reduce_dtype
            gradients += shard * held.size
    transient = (
        sum(b.gathered_bytes for b in buckets if b.proxied and (b.rule or not b.kept))
        for buckets in plan.units.values()
    )
    # A unit far larger than the rest, such as the embedding, is in flight with its gradient.
    sizes = sorted(transient, reverse=True)[:2]
    gathered = max(2 * sizes[0], _UNITS_IN_FLIGHT * sizes[-1])
    return Footprint(weights, masters, _state_bytes(plan, plan.ranks), gradients, gathered)


def stock_footprint(plan: Plan) -> Footprint:
    """The same model and optimizer under plain data parallelism."""
    weights = sum(param.nbytes for param in plan.params)
    gradients = sum(param.nbytes for param in plan.params if param.trainable)
    return Footprint(weights, 0, _state_bytes(plan, 1, model_dtype=True), gradients, 0)


def _visits(plan: Plan) -> dict[str, tuple[int, int]]:
    """Each unit's gathers and reduce-scatters in one pass, if units run in the model's order."""
    *_, last = plan.units
    headless = all(len(p.shape) < 2 for bucket in plan.units[last] for p in bucket.params)
    visits, reached = {}, False
    for unit, buckets in plan.units.items():
        reached |= any(bucket.rule for bucket in buckets)
        if isinstance(buckets[0].params[0].container, Embedding | QuantizedEmbedding):
            # A lookup's backward needs no weights. With no head, it serves as that too.
            visits[unit] = (2, 1 if buckets[0].patient else 2) if headless else (1, 1)
        else:
            # Backward finds the last unit at hand, and stops at the first that is trained.
            visits[unit] = (2 if reached and unit != last else 1, 1)
    return visits


def bytes_sent(plan: Plan, accumulation: int = 1) -> int:
    """What one rank sends for one update."""
    total, visits = 0, _visits(plan)
    has_proxies = any(bucket.proxied for bucket in plan.buckets)
    for bucket in plan.buckets:
        size, rule, (gathers, scatters) = bucket.layout.size, bucket.rule, visits[bucket.unit]
        if not bucket.proxied:
            # The trainer's all_sum, and the gather of the new weights.
            total += 3 * size * bucket.dtype.size if rule else 0
            total += size * bucket.reduce_dtype.size if rule and has_proxies else 0
        elif bucket.kept:
            total += bucket.gathered_bytes if rule else 0
        else:
            total += gathers * accumulation * bucket.gathered_bytes
        if rule and bucket.proxied:
            total += scatters * accumulation * size * bucket.reduce_dtype.size
        if rule and rule.needs != "elements":
            state = sum(layout.size for layout in state_layouts(bucket, 1).values())
            total += (3 * size + 2 * state) * bucket.master_dtype.size
    return total * (plan.ranks - 1) // plan.ranks


def stock_bytes_sent(plan: Plan) -> int:
    gradients = sum(param.nbytes for param in plan.params if param.trainable)
    return 2 * gradients * (plan.ranks - 1) // plan.ranks


def machine_memory() -> int:
    """The memory that MLX can use here."""
    info = mx.device_info()
    limit = info.get("max_recommended_working_set_size") or info.get("total_memory")
    return int(limit or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))


def same_arithmetic(params: list[Param], compute_dtype: mx.Dtype | None) -> list[int]:
    """The stages that give the same results: stage 1 has no compute dtype and no loss scaling."""
    plain = compute_dtype is None and all(param.dtype != mx.float16 for param in params)
    return [1, 2, 3] if plain else [2, 3]


def fit(plan_for: Callable[[int], Plan], stages: list[int], budget: int) -> Plan:
    """The first of `stages` that fits. At stage 3, units are kept while there is room."""
    for stage in stages:
        plan = plan_for(stage)
        needed = footprint(plan).total
        if (spare := int(budget * _SHARE_OF_BUDGET) - needed) >= 0:
            keep_units(plan, spare)
            return plan
    raise ValueError(
        f"Training needs {size_text(needed)} on each of {plan.ranks} ranks at stage {plan.stage}, "
        f"and {size_text(needed / _SHARE_OF_BUDGET)} with room for activations, but the budget is "
        f"{size_text(budget)}. Add machines, train fewer parameters, or set master_dtype='model'."
    )


def keep_units(plan: Plan, spare: int) -> int:
    """Keep gathered what fits in `spare` bytes, and return the bytes that this takes."""
    taken, visits = 0, _visits(plan)
    # Those that save the most gathers first. A trained one still needs one for each update.
    for bucket in sorted(plan.buckets, key=lambda b: bool(b.rule) - visits[b.unit][0]):
        if bucket.transient and taken + bucket.gathered_bytes <= spare:
            bucket.kept = True
            taken += bucket.gathered_bytes
    return taken


def budget_to_keep(plan: Plan, spare: int) -> int:
    """The budget under which `fit` finds `spare` bytes for keeping units."""
    return math.ceil((footprint(plan).total + spare) / _SHARE_OF_BUDGET) + 1


def kept_units(plan: Plan) -> int:
    return sum(any(bucket.kept for bucket in buckets) for buckets in plan.units.values())


def size_text(nbytes: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6)):
        if nbytes >= size:
            return f"{nbytes / size:.2f} {unit}"
    return f"{nbytes / 1e3:.1f} kB"
