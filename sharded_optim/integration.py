"""All that an integration, such as `sharded_lm`, may use beyond the public names.

It is not public: it changes together with the integrations in this repository.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.nn import BatchNorm, Module
from mlx.optimizers import Optimizer

from .checkpoint import files
from .checkpoint.replaced import Replacements
from .checkpoint.tensorfile import write_lazy
from .checkup.speeds import speeds_here
from .compat.allocator import MemoryLimit
from .compat.arrays import drop_buffer, random_key, random_words, set_random_key
from .compat.attention import fused_attention_fails, unfused_attention
from .compat.compiling import CompileOff
from .compat.graph import can_read_graphs
from .compat.library import drops_out, is_mlx_method, schedules
from .compat.loads import finish_loads, using_lazy_weights
from .compat.probes import check_mlx_for_the_disk
from .compat.scheduling import depends, link_after, paced
from .compat.transforms import tracing, with_vjp
from .disk.locator import Locator, Place
from .disk.reader import Reader
from .disk.scratch import Scratch, locked
from .disk.system import pass_cache_by
from .distributed.cluster import Cluster
from .distributed.selftest import link_rate
from .distributed.watchdog import die_soon
from .errors import DoesNotFit, RankWarning, warn
from .gather.distinct import (
    PADDING,
    Distinct,
    distinct_now,
    only_distinct,
    rounded_up,
    sparing_repeats,
)
from .gather.foldable import side_by_side, tile_tokens_of, why_not_side_by_side
from .gather.functional.blueprint import Blueprint, empty_module, plain_class
from .gather.functional.call import Call
from .gather.functional.effects import Impure, drawing_from
from .gather.known import Known, class_names, treats_rows_alone
from .gather.proxies import as_call_of, engine_of
from .gather.tiles.trial import trials_assumed
from .gather.wrapping import wrapping
from .layout import surroundings
from .layout.partition import Partition
from .optimizer import ShardedOptimizer
from .plan import options as declared
from .plan import sizes
from .plan.buckets import Plan
from .plan.choice import Fitted, Forecast, Placement, filled, shared_out
from .plan.memory import (
    Costs,
    Traffic,
    costs,
    machine_memory,
    moves_in_each_pass,
    size_text,
    traffic_by_unit,
    unused_memory,
)
from .plan.rules import inner_optimizers
from .simulate import one_block
from .simulate.clock import Passes, Times, update_times
from .simulate.estimate import Estimate, Traced
from .simulate.forward import added_bytes
from .simulate.peaks import Peak
from .simulate.speeds import PROBE_BYTES, Speeds, measure_speeds, probe_speed
from .startup import FOR_RUNNING
from .state import progress
from .state.integrity import uninterrupted
from .state.sync import StepListener

__all__ = [
    "FOR_RUNNING",
    "PADDING",
    "PROBE_BYTES",
    "Blueprint",
    "Call",
    "Cluster",
    "CompileOff",
    "Costs",
    "Distinct",
    "DoesNotFit",
    "Estimate",
    "Fitted",
    "Forecast",
    "Handle",
    "Impure",
    "Known",
    "Locator",
    "MemoryLimit",
    "Partition",
    "Passes",
    "Peak",
    "Place",
    "Placement",
    "Plan",
    "RankWarning",
    "Reader",
    "Scratch",
    "Speeds",
    "StepListener",
    "Times",
    "Traced",
    "added_bytes",
    "as_call_of",
    "can_read_graphs",
    "check_mlx_for_the_disk",
    "class_names",
    "costs",
    "declared",
    "depends",
    "die_soon",
    "distinct_now",
    "drawing_from",
    "drop_buffer",
    "empty_module",
    "files",
    "filled",
    "finish_loads",
    "fused_attention_fails",
    "is_mlx_method",
    "link_after",
    "link_rate",
    "locked",
    "machine_memory",
    "measure_speeds",
    "moves_in_each_pass",
    "one_block",
    "only_distinct",
    "paced",
    "pass_cache_by",
    "plain_class",
    "probe_speed",
    "progress",
    "random_key",
    "random_words",
    "rounded_up",
    "set_random_key",
    "shared_out",
    "side_by_side",
    "size_text",
    "sizes",
    "sparing_repeats",
    "speeds_here",
    "surroundings",
    "tile_tokens_of",
    "tracing",
    "traffic_of",
    "treats_rows_alone",
    "trials_assumed",
    "unfused_attention",
    "uninterrupted",
    "unused_memory",
    "update_times",
    "using_lazy_weights",
    "warn",
    "why_not_side_by_side",
    "with_vjp",
    "wrap_as_planned",
    "wrapping",
    "write_lazy",
]


def wrap_as_planned(
    optimizer: Optimizer,
    model: Module,
    keywords: Mapping[str, Any],
    kept: Collection[str],
    user_set_tiles: bool = False,
) -> ShardedOptimizer:
    """`ShardedOptimizer(optimizer, model, **keywords)`, keeping the buckets that a plan names.

    Unless `user_set_tiles`, `tile_tokens` is the plan's choice, and cuts only known modules.
    """
    wrapped = ShardedOptimizer.__new__(ShardedOptimizer)
    wrapped._wrap(optimizer, model, None, declared.with_defaults(keywords), kept)
    wrapped._sharding.plan.user_set_tiles = user_set_tiles
    return wrapped


def traffic_of(model: Module) -> list[Traffic]:
    """For each unit of a sharded model, what one pass moves on this rank."""
    engine = engine_of(model)
    return traffic_by_unit(engine.store.plan, engine.store.comm.rank) if engine else []


class Handle:
    """A trainer's view of a wrapped optimizer."""

    def __init__(self, optimizer: ShardedOptimizer) -> None:
        sharding = optimizer._sharding
        self._sharding = sharding
        self.cluster = sharding.cluster
        self.has_placeholders = bool(sharding.plan.placeholders)
        self.offloads = sharding.plan.offloads
        self.tile_tokens = sharding.plan.tile_tokens
        self.optimizers = list(inner_optimizers(sharding.optimizer))

    def costs(self, passes: int, sharded: bool = True) -> Costs:
        """Of an update that takes so many gradient passes, on rank 0."""
        return costs(self._sharding.plan, passes, sharded)

    def own_costs(self, passes: int) -> Costs:
        return costs(self._sharding.plan, passes, rank=self.cluster.rank)

    def moves_in_each_pass(self) -> bool:
        return moves_in_each_pass(self._sharding.plan)

    def stop_keeping(self, nbytes: float) -> int:
        """All ranks, between updates: release kept units of about so many bytes. Returns theirs."""
        plan, freed = self._sharding.plan, 0
        self._sharding.settle("releasing kept units")
        for bucket in reversed(plan.buckets) if plan.stage == 3 else ():
            if freed < nbytes and self._sharding.parts.store.stop_keeping(bucket):
                freed += bucket.gathered_bytes
        return freed

    def starting_checksums(self) -> dict[str, int]:
        """By name, of the weights as they were when the optimizer was wrapped."""
        return {p.name: crc for p, crc in self._sharding.parts.store.checksums.items()}

    def fixed_rates(self) -> list[float | None]:
        """The learning rate of each of `optimizers`, or None where it has a schedule."""
        rates: list[float | None] = []
        for optimizer in self.optimizers:
            rate = optimizer.state.get("learning_rate")
            if isinstance(rate, mx.array) and "learning_rate" not in schedules(optimizer):
                rates.append(float(rate))
            else:
                rates.append(None)
        return rates

    def has_dropout(self) -> bool:
        return any(map(drops_out, self._sharding.model.modules()))

    def has_statistics(self) -> bool:
        return any(isinstance(module, BatchNorm) for module in self._sharding.model.modules())

    def count_only(self, share: float) -> None:
        """Only this share of this rank's micro-batches counts in an update. The rest gave zeros."""
        self._sharding.status.state["counted"] = mx.array(float(share))

    def trust_rows_to_differ(self) -> None:
        """The trainer deals the rows itself, so identical gradients only mean repeated data."""
        self._sharding.status.warns_of_identical = False

    def file_sizes(self) -> tuple[int, int]:
        """The bytes of a weights file, and of a checkpoint."""
        checkpoints = self._sharding.parts.checkpoints
        return sum(entry.nbytes for entry in checkpoints.weight_entries()), checkpoints.nbytes()

    def save_weights(self, paths: Sequence[Path], instead: Replacements | None = None) -> None:
        self._sharding.save_weights(paths, instead)

    def whole_weights(self) -> Iterator[dict[str, mx.array]]:
        """All ranks: the sharded trainable weights by name, a bucket at a time."""
        self._sharding.settle("the trainer's save")
        self.cluster.comm.transport.before_save()
        for bucket in self._sharding.plan.trainable:
            if bucket.proxied:
                wholes = self._sharding.parts.store.sources[bucket].fetch(bucket.params)
                yield {name: wholes[p] for p in bucket.params for name in p.names}

    def listen(self, name: str, listener: StepListener) -> None:
        """It takes the place of any earlier listener of that name."""
        self._sharding.sync.listeners[name] = listener

    def filter_parameters(self, function: Callable[[Any], Any]) -> None:
        """Pass each result of `model.trainable_parameters()` through `function`."""
        if self._sharding.parts.proxies:
            self._sharding.parts.proxies.for_save = function
