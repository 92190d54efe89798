"""The peak memory of one training step: trace the trainer's own, and play its graph on paper."""

from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.utils import tree_map
from mlx_lm.tuner import trainer

from sharded_lm.plan_blocks import Blocks, Sample
from sharded_lm.reuse import rebound, varied
from sharded_optim import lifetimes, memory
from sharded_optim.backends import Group
from sharded_optim.cluster import Cluster
from sharded_optim.graph import Graph
from sharded_optim.plan import Plan
from sharded_optim.rules import STATE_KEY
from sharded_optim.settings import DEFAULT_TIMEOUT
from sharded_optim.sharding import Sharding
from sharded_optim.tokens import new_token
from sharded_optim.units import flatten

# Above this, a ring's hops would swell the graph and change little.
_MOST_HOPS = 8
# Nothing orders the blocks' gradients below stage 2, so there a model this small is traced whole.
_FEW_PIECES = 500


@dataclass(frozen=True)
class Peak:
    total: int
    activations: int


class _Compiled(Exception):
    """Leaves the trainer with its compiled step, and the state that the step captures."""


def trace(
    keywords: dict[str, Any],
    plan: Plan,
    sharded: bool,
    batch: tuple[mx.array, mx.array],
    group: Group,
    skip_blocks: bool = True,
) -> Peak:
    """Under `rehearse`, with the trainer's `keywords`. The model is of no use afterwards."""
    model, optimizer = keywords["model"], keywords["optimizer"]
    accumulation = keywords["args"].grad_accumulation_steps
    model.train()
    whole_model = plan.stage < 2 and sum(len(b.layout.pieces) for b in plan.buckets) <= _FEW_PIECES
    blocks = Blocks(model, plan, batch[0][:, :-1], skip_blocks and not whole_model)
    if sharded:
        if plan.ranks > _MOST_HOPS:
            group.backend = replace(group.backend, sum_scatter=True)
        optimizer = _hollow_optimizer(optimizer, model, blocks.plan, group, accumulation > 1)
    else:
        optimizer.init(model.trainable_parameters())
    step, state = _compiled_step(keywords | {"optimizer": optimizer})
    carried = tree_map(mx.zeros_like, model.trainable_parameters()) if accumulation > 1 else None
    pieces, views = _as_updated(blocks.plan) if sharded else ([], set())
    given = [*pieces, *(a for a in _arrays([state, batch, carried]) if id(a) not in views)]
    loss, count, _ = step(batch, carried, True)
    graph = Graph(_arrays([state, loss, count]), given)
    queue = lifetimes.CPU if mx.default_device() == mx.cpu else lifetimes.METAL
    played = lifetimes.Lifetimes(graph.outputs, graph.value(batch[0]), queue)

    whole, traced = (
        memory.footprint(p, accumulation) if sharded else memory.stock_footprint(p)
        for p in (plan, blocks.plan)
    )
    before = whole.resting + (whole.gradients if accumulation > 1 else 0)
    gradients = 0 if accumulation > 1 else whole.gradients - traced.gradients
    last = graph.value(loss).producer
    forward = lifetimes.ancestors(last) if last else set()
    activations = [b for b in played.buffers if b.from_source and b.maker in forward]
    saved, turn = _saved_by_skipped(blocks.samples, graph, played)
    # Backward trades the skipped blocks' activations for their gradients.
    growth = played.growth(played.buffers)
    peak = max(max(growth[: turn + 1]) + saved, max(growth[turn:]) + gradients)
    needed = played.growth(replace(b, freed=max(b.born, b.last_read)) for b in activations)
    return Peak(before + peak, max(needed) + saved)


def _saved_by_skipped(
    samples: list[Sample], graph: Graph, played: lifetimes.Lifetimes
) -> tuple[int, int]:
    """What the skipped blocks would save for backward, and when half of that would be freed."""
    saved: list[tuple[float, int]] = []
    for sample in samples:
        tags = (sample.start, sample.end, sample.next_end)
        start, end, next_end = (played.first_use[graph.value(tag)] for tag in tags)
        own = (b for b in played.buffers if start < b.born < end and b.last_read > next_end)
        saved += [(buffer.freed, buffer.nbytes * sample.skipped) for buffer in own]
    total = left = sum(nbytes for _, nbytes in saved)
    for freed, nbytes in sorted(saved):
        if 2 * (left := left - nbytes) <= total:
            return total, int(min(freed, played.now))
    return 0, 0


def _hollow_optimizer(
    optimizer: Any, model: Module, plan: Plan, group: Group, accumulated: bool
) -> SimpleNamespace:
    """A sharded optimizer as it is between steps, with unevaluated zeros for its shards."""
    sharding = Sharding(optimizer, model, plan, Cluster(group, DEFAULT_TIMEOUT))
    store = sharding.store
    for bucket in plan.buckets:
        pieces = bucket.layout.pieces
        for shards in (store.shards, store.gradients) if accumulated else (store.shards,):
            if bucket in shards:
                shards[bucket][:] = [mx.zeros(p.shard_size, bucket.master_dtype) for p in pieces]
        if bucket.kept:
            store.kept[bucket][:] = [mx.zeros(p.size, bucket.compute_dtype) for p in pieces]
        for param in bucket.params if bucket.proxied else ():
            param.write(new_token(plan.ranks))
    for moment in sharding.moments:
        dtype = moment.layout.tensors[0].dtype
        moment.shards[:] = [mx.zeros(piece.shard_size, dtype) for piece in moment.layout.pieces]
    store.whole = False
    if sharding.proxies:
        sharding.proxies.install()
    optimizer.init({})
    optimizer.state[STATE_KEY] = sharding.state
    return SimpleNamespace(state=optimizer.state, update=lambda _, tree: sharding.update(tree))


def _as_updated(plan: Plan) -> tuple[list[mx.array], set[int]]:
    """An update leaves resident weights as views of gathered pieces, each freed only as a whole."""
    pieces, views = [], set()
    for bucket in (bucket for bucket in plan.trainable if not bucket.proxied):
        flats = [mx.zeros(piece.size, bucket.dtype) for piece in bucket.layout.pieces]
        wholes = bucket.layout.unpack(flats)
        for param in (p for p in bucket.params if len(bucket.layout.places[p]) == 1):
            param.write(wholes[param])
            views.add(id(wholes[param]))
        pieces += flats
    return pieces, views


def _compiled_step(keywords: dict[str, Any]) -> tuple[Any, ...]:
    def leave(step: Any, inputs: Any, outputs: Any) -> None:
        raise _Compiled(mx.compile(step, inputs, outputs), outputs)

    mx.enable_compile()  # An uncompiled update would evaluate the step.
    try:
        rebound(trainer.train, mx=varied(mx, compile=leave))(**keywords)
    except _Compiled as found:
        return found.args
    raise ValueError("This mlx-lm's trainer compiles no step, so the planner cannot trace it.")


def _arrays(tree: Any) -> list[mx.array]:
    return [leaf for leaf in flatten(tree).values() if isinstance(leaf, mx.array)]
