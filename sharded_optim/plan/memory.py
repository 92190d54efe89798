"""What a plan costs each rank, in memory, in traffic and on its disk."""

import os
import re
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import astuple, dataclass, replace

import mlx.core as mx
import psutil
from mlx.nn import Embedding, QuantizedEmbedding

from ..layout.partition import Partition
from .buckets import MASTER, Bucket, Plan, Residence
from .options import Options

# Units alive at once: one in use, the next on its way, and one unit's whole gradient.
_UNITS_IN_FLIGHT = 3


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


@dataclass(frozen=True)
class DiskUse:
    """Bytes on one rank's disk: the training state's, and those moved for one update."""

    space: int = 0
    read: int = 0
    written: int = 0


@dataclass
class Traffic:
    """The bytes that one pass moves for one unit. Those sent count as in `bytes_in_turn`."""

    is_block: bool
    sent_forward: float = 0
    sent_backward: float = 0
    read_forward: float = 0
    read_backward: float = 0
    written: float = 0


@dataclass(frozen=True)
class Costs:
    """What a plan costs whatever the batch."""

    held: Footprint
    bytes_sent: int
    kept_units: int = 0
    disk: DiskUse = DiskUse()
    # The part of `held` that follows the rank's share.
    shards: int = 0
    moves_in_each_pass: bool = False


def costs(plan: Plan, accumulation: int, sharded: bool = True, rank: int = 0) -> Costs:
    if sharded:
        kept = kept_units(plan) if plan.stage == 3 else 0
        held, sent = footprint(plan, accumulation, rank), bytes_sent(plan, accumulation, rank)
        shards = sum(
            sum(_shards(b, plan, accumulation, rank)) for b in plan.buckets if not b.state_on_disk
        )
        return Costs(
            held, sent, kept, disk_use(plan, accumulation, rank), shards, moves_in_each_pass(plan)
        )
    held, ranks = _stock_footprint(plan), plan.partition.ranks
    return Costs(held, 2 * held.gradients * (ranks - 1) // ranks)


def _shards(bucket: Bucket, plan: Plan, accumulation: int = 1, rank: int = 0) -> list[int]:
    """The bytes of a rank's shards of the masters, the moments and the gradients."""
    shard = bucket.layout.shard_size(rank)
    master = bucket.encoding(MASTER).nbytes(shard, bucket.master_dtype) * bucket.has_master
    moments = sum(
        bucket.encoding(kind).nbytes(layout.shard_size(rank), layout.tensors[0].dtype)
        for kind, layout in bucket.moments(plan.partition).items()
    )
    summed = bucket.master_dtype if accumulation > 1 else bucket.reduce_dtype
    return [master, moments, shard * summed.size if bucket.rule and bucket.proxied else 0]


def disk_use(plan: Plan, accumulation: int = 1, rank: int = 0) -> DiskUse:
    space = read = written = 0
    visits = _visits(plan)
    for bucket in (bucket for bucket in plan.buckets if bucket.offloaded):
        read += accumulation * _fetches(bucket, visits) * _read_for_a_use(bucket, plan, rank)
        if not bucket.rule:
            continue
        master, moments, gradients = _shards(bucket, plan, accumulation, rank)
        space += master + moments + gradients
        written += master + moments + accumulation * gradients
    return DiskUse(space, read + written, written)


def _fetches(bucket: Bucket, visits: Mapping[str, tuple[int, int]]) -> int:
    """How often one pass fetches its whole weights. A lookup reads only rows from a disk."""
    if not bucket.transient:
        return 0
    is_table = isinstance(bucket.params[0].container, Embedding | QuantizedEmbedding)
    return visits[bucket.unit][0] - (is_table and bucket.weights_on_disk)


def _read_for_a_use(bucket: Bucket, plan: Plan, rank: int) -> int:
    if not bucket.offloaded:
        return 0
    if not bucket.rule:
        return bucket.layout.size * bucket.dtype.size
    if bucket.lean and bucket.compute_dtype == mx.bfloat16:  # Lean masters hold that apart.
        return bucket.layout.shard_size(rank) * mx.bfloat16.size
    return _shards(bucket, plan, rank=rank)[0]


def traffic_by_unit(plan: Plan, rank: int) -> list[Traffic]:
    visits, partition = _visits(plan), plan.partition
    gather, scatter = _link_shares(partition)
    found = []
    for unit, buckets in plan.units.items():
        traffic = Traffic(is_block=len({id(p.container) for b in buckets for p in b.params}) > 2)
        for bucket in buckets:
            fetches = _fetches(bucket, visits)
            early, late = min(1, fetches), max(0, fetches - 1)
            sent = 0 if bucket.weights_on_disk else bucket.gathered_bytes * gather
            traffic.sent_forward += early * sent
            traffic.sent_backward += late * sent
            traffic.read_forward += early * _read_for_a_use(bucket, plan, rank)
            traffic.read_backward += late * _read_for_a_use(bucket, plan, rank)
            if bucket.rule and bucket.proxied:
                gradients = visits[unit][1] * bucket.layout.size * bucket.reduce_dtype.size
                traffic.sent_backward += gradients * scatter
                traffic.written += bucket.state_on_disk * _shards(bucket, plan, rank=rank)[2]
        found.append(traffic)
    return found


def footprint(plan: Plan, accumulation: int = 1, rank: int = 0) -> Footprint:
    weights = masters = moments = gradients = 0
    for bucket in plan.buckets:
        shards = [0, 0, 0] if bucket.state_on_disk else _shards(bucket, plan, accumulation, rank)
        if bucket.kept or not bucket.proxied:
            weights += bucket.gathered_bytes
        if bucket.rule is None:
            weights += shards[0]
            continue
        masters, moments = masters + shards[0], moments + shards[1]
        gradients += shards[2] if bucket.proxied else bucket.gathered_bytes
    transient = (
        sum(b.gathered_bytes for b in buckets if b.proxied and (b.rule or not b.kept))
        for buckets in plan.units.values()
    )
    # A unit far larger than the rest, such as the embedding, is in flight with its gradient.
    sizes = sorted(transient, reverse=True)[:2]
    gathered = max(2 * sizes[0], _UNITS_IN_FLIGHT * sizes[-1])
    return Footprint(weights, masters, moments, gradients, gathered)


def _stock_footprint(plan: Plan) -> Footprint:
    """The same model and optimizer under plain data parallelism."""
    weights = sum(param.nbytes for param in plan.params)
    gradients = sum(param.nbytes for param in plan.params if param.trainable)
    moments = sum(_moment_elements(bucket) * bucket.dtype.size for bucket in plan.trainable)
    return Footprint(weights, 0, moments, gradients, 0)


def saved_bytes(plan: Plan) -> tuple[int, int]:
    """Of a weights file, and of a checkpoint."""
    state = ((b.layout.size + _moment_elements(b)) * b.master_dtype.size for b in plan.trainable)
    return sum(param.nbytes for param in plan.params if param.trainable), sum(state)


def _moment_elements(bucket: Bucket) -> int:
    return sum(layout.size for layout in bucket.moments(Partition(1)).values())


def _visits(plan: Plan) -> dict[str, tuple[int, int]]:
    """Each unit's gathers and reduce-scatters in one pass, if units run in the model's order."""
    *_, last = plan.units
    headless = all(len(p.shape) < 2 for bucket in plan.units[last] for p in bucket.params)
    visits, reached = {}, False
    for unit, buckets in plan.units.items():
        reached |= any(bucket.rule for bucket in buckets)
        if isinstance(buckets[0].params[0].container, Embedding | QuantizedEmbedding):
            # A lookup's backward needs no weights. A model with no head uses the table twice.
            visits[unit] = (2, 1 if buckets[0].defers_reduce else 2) if headless else (1, 1)
        else:
            # Backward needs no regather of the last unit, or of those before any trained one.
            visits[unit] = (2 if reached and unit != last else 1, 1)
    return visits


def _exchanged(plan: Plan, accumulation: int) -> tuple[int, int, int]:
    """The whole bytes that one update gathers, reduce-scatters, and passes to `all_sum` twice."""
    gathered = scattered = summed = 0
    visits, has_placeholders = _visits(plan), bool(plan.placeholders)
    for bucket in plan.buckets:
        size, rule, (gathers, scatters) = bucket.layout.size, bucket.rule, visits[bucket.unit]
        if not bucket.transient or bucket.weights_on_disk:
            gathered += bucket.gathered_bytes if rule else 0
        else:
            gathered += gathers * accumulation * bucket.gathered_bytes
        if rule and bucket.proxied:
            scattered += scatters * accumulation * size * bucket.reduce_dtype.size
        elif rule:
            summed += 2 * size * bucket.dtype.size  # By the trainer's all_sum.
            scattered += size * bucket.reduce_dtype.size if has_placeholders else 0
        if rule and rule.needs != "elements":
            gathered += (2 * size + _moment_elements(bucket)) * bucket.master_dtype.size
            scattered += (size + _moment_elements(bucket)) * bucket.master_dtype.size
    return gathered, scattered, summed


def bytes_sent(plan: Plan, accumulation: int = 1, rank: int = 0) -> int:
    """What one rank sends for one update."""
    gathered, scattered, summed = _exchanged(plan, accumulation)
    # A gather passes on every shard but the next rank's, and a reduce-scatter all but its own.
    span, ranks = plan.partition.span, plan.partition.ranks
    spared = len(span(gathered, (rank + 1) % ranks)) + len(span(scattered, rank)) + summed // ranks
    return gathered + scattered + summed - spared


def moves_in_each_pass(plan: Plan) -> bool:
    """Whether an update that takes more passes sends, reads or writes more."""
    return any(
        own.sent_forward or own.sent_backward or own.read_forward or own.written
        for own in traffic_by_unit(plan, rank=0)
    )


def bytes_in_turn(plan: Plan, accumulation: int = 1) -> float:
    """What a link must carry for one update, with what goes each way at once counted once."""
    gather, scatter = _link_shares(plan.partition)
    gathered, scattered, summed = _exchanged(plan, accumulation)
    return gathered * gather + scattered * scatter + summed * (1 - 1 / plan.partition.ranks)


def _link_shares(partition: Partition) -> tuple[float, float]:
    """The time of a gather and of a reduce-scatter, over that of sending the whole piece.

    Where shards go round the ring, even ranks send first and odd ones second.
    """
    ranks = partition.ranks
    passed_on = 1 - 1 / ranks
    if partition.even:
        return passed_on, passed_on if ranks <= 2 else 2 * passed_on
    shares = [slots / sum(partition.slots) for slots in partition.slots]
    in_turns = (ranks - 1) * (max(shares[::2]) + max(shares[1::2]))
    return in_turns, in_turns


def machine_memory() -> int:
    """The memory that MLX can use here."""
    info = mx.device_info()
    limit = info.get("max_recommended_working_set_size") or info.get("total_memory")
    return int(limit or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))


def budget_of(options: Options) -> int | None:
    """In bytes. One that sets no limit, such as `math.inf`, is all that this machine has."""
    budget = options["memory_budget"]
    if budget is None:
        return None
    return int(budget) if float(budget) < sys.maxsize else machine_memory()


def unused_memory() -> int:
    """What can be taken from the system without taking it from another program."""
    if sys.platform == "darwin":
        return _unused_on_macos()
    return int(psutil.virtual_memory().available)


def _unused_on_macos() -> int:
    """psutil would count other programs' inactive pages, which are freed only by compressing them.

    Speculative pages need no line: XNU counts them as file-backed, and `vm_stat` not as free.
    """
    report = subprocess.run(["/usr/bin/vm_stat"], capture_output=True, text=True, check=True).stdout
    (page_bytes,) = re.findall(r"page size of (\d+) bytes", report)
    pages = re.findall(r"(?m)^(?:Pages free|Pages purgeable|File-backed pages): +(\d+)", report)
    return int(page_bytes) * sum(map(int, pages))


def keep_units(plan: Plan, spares: Sequence[float]) -> list[int]:
    """Keep gathered what fits in every rank's spare bytes, and return what this takes of them."""
    taken, visits = [0] * len(spares), _visits(plan)
    # First the buckets that save the most gathers: a trained one is still gathered each update.
    for bucket in sorted(plan.buckets, key=lambda b: bool(b.rule) - visits[b.unit][0]):
        if not bucket.transient:
            continue
        # What is kept as it is needs no shard any more.
        frees = replace(bucket, residence=Residence.KEPT).kept_as_is
        after = [
            own + bucket.gathered_bytes - (_shards(bucket, plan, rank=rank)[0] if frees else 0)
            for rank, own in enumerate(taken)
        ]
        if all(own <= spare for own, spare in zip(after, spares)):
            bucket.residence, taken = Residence.KEPT, after
    return taken


def keep_named(plan: Plan, labels: Collection[str]) -> None:
    """Keep gathered the buckets that `keep_units` chose in another plan of the same model."""
    for bucket in plan.buckets:
        if bucket.transient and bucket.label in labels:
            bucket.residence = Residence.KEPT


def kept_units(plan: Plan) -> int:
    return sum(any(bucket.kept for bucket in buckets) for buckets in plan.units.values())


def size_text(nbytes: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if nbytes >= size:
            return f"{nbytes / size:.2f} {unit}"
    return f"{nbytes / 1e3:.1f} kB"
