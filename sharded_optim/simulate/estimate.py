"""The memory and work of one training step: trace the trainer's own, and play its graph."""

import math
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.nn import Module
from mlx.optimizers import Optimizer
from mlx.utils import tree_map

from ..compat.graph import Graph
from ..compat.probes import check_mlx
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
from .blocks import Blocks, tag
from .lifetimes import Lifetimes
from .paper import PaperCluster, PaperDisk
from .peaks import PeakReader, Peaks
from .work import Tally, Work

# Above this, a ring's hops would swell the graph and change little.
_MOST_HOPS = 8
# Nothing orders the blocks' gradients below stage 2, so there a model this small is traced whole.
_FEW_PIECES = 500


class Traced(NamedTuple):
    peaks: Peaks
    work: Work
    nodes: int


# Given an optimizer: a compiled step, from (batch, earlier gradients, whether to update) to
# (loss, ..., gradients), and the state that it captures.
Compile = Callable[[Any], tuple[Callable[..., Any], Any]]


class Estimate:
    """Training `model` on `ranks` machines, without running it. Stage 0 shards nothing.

    An update takes so many gradient `passes`. `user_set_tiles` is as for `wrap_as_planned`.
    """

    def __init__(
        self,
        model: Module,
        optimizer: Optimizer,
        ranks: int,
        options: Options,
        passes: int,
        user_set_tiles: bool = False,
    ) -> None:
        check_mlx()
        self._model, self._optimizer, self._passes = model, optimizer, passes
        stage, params = int(options["stage"]), survey(model, options["units"])
        self._sharded, self._disk = stage > 0, PaperDisk()
        self._options = options if stage else with_defaults({"master_dtype": "model"})
        partition = Partition.of(ranks, self._options["shares"])
        self.plan = make_plan(params, optimizer, stage or 1, partition, self._options)
        self.plan.user_set_tiles = user_set_tiles
        self.exact_stages = same_arithmetic(params, options)
        self.spills = any(bucket.state_on_disk for bucket in self.plan.buckets)
        self._end_of_pass = tag()

    def costs(self, rank: int = 0) -> Costs:
        return memory.costs(self.plan, self._passes, self._sharded, rank)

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

    def trace(
        self,
        compile_step: Compile,
        batch: list[Any],
        tokens: mx.array,
        shape: tuple[int, ...],
        folded: int = 1,
        compiled: bool = True,
        skip_blocks: bool = True,
        with_work: bool = True,
    ) -> Traced:
        """Rank 0's step. The model is of no use after.

        `batch` has `folded` micro-batches, and each makes inputs of this `shape` from `tokens`.
        """
        plan, carries = self.plan, self._passes > 1
        few = plan.stage < 2 and sum(len(b.layout.pieces) for b in plan.buckets) <= _FEW_PIECES
        self._model.train()
        with rehearse(plan.partition.ranks) as group:
            blocks = Blocks(self._model, plan, mx.zeros(shape, mx.int32), skip_blocks, few)
            step, state = compile_step(self._start(blocks.plan, group))
            blocks.mark()
            carried = (
                tree_map(mx.zeros_like, self._model.trainable_parameters()) if carries else None
            )
            pieces, views = _as_updated(blocks.plan) if self._sharded else ([], set())
            given = [*pieces, *(a for a in _arrays([state, batch, carried]) if id(a) not in views)]
            self._disk.rounds.clear()
            if not compiled or plan.offloads:
                loss, *results = self._uncompiled(step, batch, carried)
            else:
                loss, *results = step(batch, carried, True)[:-1]
        outputs, rounds = _arrays([state, loss, results]), self._disk.rounds
        graph = Graph([*outputs, *(array for arrays in rounds for array in arrays)], given)
        ends, *earlier = ([*map(graph.value, arrays)] for arrays in (outputs, *rounds))
        sources = [*graph.leaves_like(tokens), graph.value(self._disk.row_origin)]
        played = Lifetimes(ends, sources, earlier, with_work)
        blocks.loops.unfold(played.buffers)

        whole = self.costs().held
        traced = memory.costs(blocks.plan, self._passes, self._sharded).held
        before = whole.resting + (whole.gradients if carries else 0)
        gradients = 0 if carries else whole.gradients - traced.gradients
        reader = PeakReader(graph, played, blocks, shape, folded)
        peaks = reader.peaks(graph.value(loss), before, gradients)
        work = self._work(graph, played, blocks, loss) if with_work else Work()
        return Traced(peaks, work, len(played.order))

    def _work(self, graph: Graph, played: Lifetimes, blocks: Blocks, loss: mx.array) -> Work:
        tally = Tally(played.order, played.tasks)
        for sample in blocks.samples:
            marks = sample.marks
            for start, end in ((marks.start, marks.end), (marks.back_start, marks.back_end)):
                tally.repeat(graph.value(start), graph.value(end), sample.skipped)
        whole, traced = (sum(b.layout.size for b in p.trainable) for p in (self.plan, blocks.plan))
        last = graph.value(self._end_of_pass)
        return tally.work(graph.value(loss), last, blocks.vocabulary, whole / traced)

    def _uncompiled(self, step: Callable[..., Any], batch: list[Any], carried: Any) -> list[Any]:
        """That update would read the gradients' norm, so it is made apart."""
        sharding = self._sharding
        mx.disable_compile()
        try:
            results = list(step(batch, carried, False))
        finally:
            mx.enable_compile()
        self._mark_end_of_pass(results[-1])
        self._disk.rounds.append([*_arrays(results), sharding.cluster.comm.chain.tail])
        gradients = {
            b: [mx.zeros(piece.shard_size(0), b.master_dtype) for piece in b.layout.pieces]
            for b in sharding.plan.trainable
        }
        gradients |= sharding.parts.update.proxied_shards(mx.ones(len(sharding.plan.placeholders)))
        sharding.parts.store.discard_gradients()
        sharding.parts.moments.step(gradients, mx.array(True), compiling=False)
        return results

    def _update(self, _: Module, gradients: Any) -> None:
        self._mark_end_of_pass(gradients)
        loop.update(self._sharding, gradients)

    def _mark_end_of_pass(self, gradients: Any) -> None:
        link: Any = mx.depends(mx.array(0), [*_arrays(gradients), self._end_of_pass])
        self._sharding.cluster.comm.chain.follow([link])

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
        for bucket in (b for b in plan.trainable if b.proxied and self._passes > 1):
            zeros = [mx.zeros(p.shard_size(0), bucket.master_dtype) for p in bucket.layout.pieces]
            store.assign(bucket, GRADIENT, zeros)
        # These stay to the end, and so stand for the new weights that replace them one by one.
        uncaptured = [store.sources[b].held() for b in plan.buckets if b.state_on_disk]
        state = [sharding.state, uncaptured]
        return SimpleNamespace(state=state, update=self._update)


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
