"""The peak memory of one training step: trace the trainer's own, and play its graph on paper."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
from mlx.nn import Module
from mlx.optimizers import Optimizer
from mlx.utils import tree_map

from ..compat.graph import Graph
from ..compat.transforms import Arrays
from ..distributed.backends import Group
from ..layout.partition import Partition
from ..layout.units import Param, flatten, survey
from ..plan import memory
from ..plan.buckets import GRADIENT, Plan, make_plan
from ..plan.choice import same_arithmetic
from ..plan.memory import Costs
from ..plan.options import Options, with_defaults
from ..sharding import loop
from ..sharding.lifecycle import Sharding
from ..state.storage import Storage
from ..testing.rehearsal import rehearse
from . import lifetimes
from .blocks import Blocks, Sample
from .order import ancestors
from .paper import PaperCluster, PaperDisk

# Above this, a ring's hops would swell the graph and change little.
_MOST_HOPS = 8
# Nothing orders the blocks' gradients below stage 2, so there a model this small is traced whole.
_FEW_PIECES = 500


@dataclass(frozen=True)
class Peak:
    """The step's peak, and the most that three kinds of arrays take, each at its own time."""

    total: int
    activations: int  # Those that forward makes, other than the two below.
    logits: int
    attention: int


# Given an optimizer: a compiled step, from (batch, earlier gradients, whether to update) to
# (loss, ..., gradients), and the state that it captures.
Compile = Callable[[Any], tuple[Callable[..., Any], Any]]


class Estimate:
    """Training `model` on `ranks` machines, without running it. Stage 0 shards nothing."""

    def __init__(
        self, model: Module, optimizer: Optimizer, ranks: int, options: Options, accumulation: int
    ) -> None:
        self._model, self._optimizer, self._accumulation = model, optimizer, accumulation
        stage, params = int(options["stage"]), survey(model, options["units"])
        self._sharded, self._disk = stage > 0, PaperDisk()
        self._options = options if stage else with_defaults({"master_dtype": "model"})
        partition = Partition.of(ranks, self._options["shares"])
        self.plan = make_plan(params, optimizer, stage or 1, partition, self._options)
        self.exact_stages = same_arithmetic(params, options)

    def costs(self, rank: int = 0) -> Costs:
        return memory.costs(self.plan, self._accumulation, self._sharded, rank)

    def saved_bytes(self) -> tuple[int, int]:
        return memory.saved_bytes(self.plan)

    def weights_on_disk(self) -> list[Param]:
        return [
            param
            for bucket in self.plan.buckets
            if bucket.weights_on_disk
            for param in bucket.params
        ]

    def keep_all(self) -> None:
        memory.keep_named(self.plan, {bucket.label for bucket in self.plan.buckets})

    def peak(self, compile_step: Compile, batch: Arrays, skip_blocks: bool = True) -> Peak:
        """Of rank 0. The model is of no use afterwards."""
        plan, carries = self.plan, self._accumulation > 1
        few = plan.stage < 2 and sum(len(b.layout.pieces) for b in plan.buckets) <= _FEW_PIECES
        self._model.train()
        with rehearse(plan.partition.ranks) as group:
            blocks = Blocks(self._model, plan, batch[0][:, :-1], skip_blocks, few)
            step, state = compile_step(self._start(blocks.plan, group))
            carried = (
                tree_map(mx.zeros_like, self._model.trainable_parameters()) if carries else None
            )
            pieces, views = _as_updated(blocks.plan) if self._sharded else ([], set())
            given = [*pieces, *(a for a in _arrays([state, batch, carried]) if id(a) not in views)]
            self._disk.rounds.clear()
            spills = any(bucket.state_on_disk for bucket in plan.buckets)
            run = self._in_rounds if spills else lambda step, *rest: step(*rest, True)[:-1]
            loss, *results = run(step, batch, carried)
        outputs, rounds = _arrays([state, loss, results]), self._disk.rounds
        graph = Graph([*outputs, *(array for arrays in rounds for array in arrays)], given)
        ends, *earlier = ([*map(graph.value, arrays)] for arrays in (outputs, *rounds))
        sources = [graph.value(batch[0]), graph.value(self._disk.row_origin)]
        played = lifetimes.Lifetimes(ends, sources, earlier)
        blocks.loops.unfold(played.buffers)

        whole = self.costs().held
        traced = memory.costs(blocks.plan, self._accumulation, self._sharded).held
        before = whole.resting + (whole.gradients if carries else 0)
        gradients = 0 if carries else whole.gradients - traced.gradients
        last = graph.value(loss).producer
        forward = ancestors(last) if last else set()
        saved, turn = _saved_by_skipped(blocks.samples, graph, played, played.buffers)
        # Backward frees the skipped blocks' activations as it makes their gradients.
        growth = played.growth(played.buffers)
        peak = max(max(growth[: turn + 1]) + saved, max(growth[turn:]) + gradients)
        kinds: tuple[list[lifetimes.Buffer], ...] = [], [], []
        square = (batch[0].shape[1] - 1,) * 2
        for buffer in (buffer for buffer in played.buffers if buffer.from_source):
            if buffer.shape[-1:] == (blocks.vocabulary,):
                kinds[1].append(buffer)
            elif _is_of_attention(buffer, square):
                kinds[2].append(buffer)
            elif buffer.maker in forward:
                kinds[0].append(buffer)
        sizes = (
            max(played.growth(replace(b, freed=max(b.born, b.last_read)) for b in kind))
            + _saved_by_skipped(blocks.samples, graph, played, kind)[0]
            for kind in kinds
        )
        return Peak(before + peak, *sizes)

    def _in_rounds(self, step: Callable[..., Any], batch: Arrays, carried: Any) -> list[Any]:
        """With state on disk. That update would read the gradients' norm, so it is made apart."""
        sharding = self._sharding
        mx.disable_compile()
        try:
            results = list(step(batch, carried, False))
        finally:
            mx.enable_compile()
        self._disk.rounds.append([*_arrays(results), sharding.cluster.comm.chain.tail])
        gradients = {
            b: [mx.zeros(piece.shard_size(0), b.master_dtype) for piece in b.layout.pieces]
            for b in sharding.plan.trainable
        }
        sharding.parts.moments.step(gradients, mx.array(True), compiling=False)
        return results

    def _start(self, plan: Plan, group: Group) -> Any:
        """The trainer's optimizer as it is between steps, started as in a real run."""
        model, optimizer = self._model, self._optimizer
        if not self._sharded:
            optimizer.init(Module.trainable_parameters(model))
            return optimizer
        group.backend = replace(group.backend, sum_scatter=group.size() > _MOST_HOPS)
        cluster = PaperCluster(group, math.inf)
        storage = self._disk if plan.offloads else Storage()
        cluster.comm.share_out(plan.partition)
        cluster.comm.may_overlap |= plan.offloads
        self._sharding = sharding = Sharding(
            optimizer, model, plan, cluster, self._options, storage
        )
        store = sharding.parts.store
        sharding.start(load=False)
        for bucket in (b for b in plan.trainable if b.proxied and self._accumulation > 1):
            zeros = [mx.zeros(p.shard_size(0), bucket.master_dtype) for p in bucket.layout.pieces]
            store.assign(bucket, GRADIENT, zeros)
        # These stay to the end, and so stand for the new weights that replace them one by one.
        uncaptured = [store.sources[b].held() for b in plan.buckets if b.state_on_disk]
        state = [sharding.state, uncaptured]
        return SimpleNamespace(state=state, update=lambda _, g: loop.update(sharding, g))


def _is_of_attention(buffer: lifetimes.Buffer, square: tuple[int, ...]) -> bool:
    """Whether it holds scores: all of them, or a fused kernel's block of them and its sums."""
    if buffer.is_scratch and buffer.maker:
        return buffer.maker.name.startswith("ScaledDotProductAttention")
    return len(buffer.shape) > 3 and buffer.shape[-2:] == square


def _saved_by_skipped(
    samples: list[Sample], graph: Graph, played: lifetimes.Lifetimes, among: list[lifetimes.Buffer]
) -> tuple[int, int]:
    """What the skipped blocks would save for backward, and when half of that would be freed."""
    saved: list[tuple[float, int]] = []
    for sample in samples:
        tags = (sample.start, sample.end, sample.next_end)
        start, end, next_end = (played.first_use[graph.value(tag)] for tag in tags)
        own = (b for b in among if start < b.born < end and b.last_read > next_end)
        saved += [(buffer.freed, buffer.nbytes * sample.skipped) for buffer in own]
    total = left = sum(nbytes for _, nbytes in saved)
    for freed, nbytes in sorted(saved):
        if 2 * (left := left - nbytes) <= total:
            return total, int(min(freed, played.now))
    return 0, 0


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


def _arrays(tree: Any) -> list[mx.array]:
    return [leaf for leaf in flatten(tree).values() if isinstance(leaf, mx.array)]
