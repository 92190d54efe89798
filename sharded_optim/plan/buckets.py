"""The stages, as policy: which parameters get proxies, and in which dtypes they are held."""

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.nn import BatchNorm, Embedding, Module
from mlx.optimizers import SGD, Adam, AdamW, Lion, Optimizer

from ..layout.encodings import BLOCK, Blocks8, Encoding, Float24
from ..layout.partition import ALIGNMENT, Partition
from ..layout.pieces import Layout, Tensor
from ..layout.units import Param, walk
from .options import FLOATS, Options, as_text
from .rules import Rule, Rules, state_of

# Trainable weights stay resident up to these shares of the model's bytes, so that any
# trainer can save them. Adapters sit beside a frozen layer that they are smaller than.
_RESIDENT_SHARE = 1 / 20
_ADAPTER_SHARE = 1 / 3
# A tied embedding's gradient comes first and last in backward. Holding it whole in between saves
# a reduce-scatter, and is done where it is at most this share of a rank's gradient shards.
_DEFERRED_SHARE = 2 / 3

# The optimizers whose moments may be lean, and for each moment whether it has a sign.
LEAN_MOMENTS: dict[type, dict[str, bool]] = {
    Adam: {"m": True, "v": False},
    AdamW: {"m": True, "v": False},
    Lion: {"m": True},
    SGD: {"v": True},
}


class Residence(enum.Enum):
    """Where a bucket's whole weights are between uses."""

    RESIDENT = enum.auto()  # In the model, with no proxies.
    KEPT = enum.auto()  # Behind proxies, gathered once after each update.
    TRANSIENT = enum.auto()  # Nowhere: gathered for each use, and released.


class Kind(NamedTuple):
    """One of the arrays that are stored for each piece of a bucket."""

    name: str
    dtype: str = ""  # For the optimizer's state, in which one name may have several.


MASTER = Kind("master")  # Of a frozen bucket, the shard of its weights.
GRADIENT = Kind("gradient")  # Summed over ranks and micro-batches, times the loss scale.


def _master_dtype(param: Param, options: Options) -> mx.Dtype:
    wider = param.trainable and param.dtype.size < 4
    return mx.float32 if wider and isinstance(options["master_dtype"], mx.Dtype) else param.dtype


def _compute_dtype(param: Param, options: Options) -> mx.Dtype:
    return (options["compute_dtype"] or param.dtype) if param.dtype in FLOATS else param.dtype


@dataclass(eq=False)
class Bucket:
    """The parameters of one unit that are treated alike, and so share a layout."""

    unit: str
    params: list[Param]
    layout: Layout
    rule: Rule | None  # None if frozen
    residence: Residence
    master_dtype: mx.Dtype
    compute_dtype: mx.Dtype
    reduce_dtype: mx.Dtype
    # Whether its whole gradient may wait for that of another use, to be reduce-scattered once.
    defers_reduce: bool = False
    lean: bool = False
    # What the option asks for. `weights_on_disk` and `state_on_disk` say what follows from it.
    offloaded: bool = False
    _moments: dict[Partition, dict[Kind, Layout]] = field(default_factory=dict, repr=False)

    @property
    def dtype(self) -> mx.Dtype:
        return self.params[0].dtype

    @property
    def proxied(self) -> bool:
        return self.residence is not Residence.RESIDENT

    @property
    def kept(self) -> bool:
        return self.residence is Residence.KEPT

    @property
    def transient(self) -> bool:
        return self.residence is Residence.TRANSIENT

    @property
    def kept_as_is(self) -> bool:
        """Frozen, and whole in memory in its own dtype, so that nothing else need be stored."""
        return self.kept and not self.rule and self.compute_dtype == self.dtype

    @property
    def weights_on_disk(self) -> bool:
        """Frozen, and read whole from this rank's disk."""
        return self.offloaded and not self.rule and not self.kept_as_is

    @property
    def state_on_disk(self) -> bool:
        """Trained, with its masters, moments and gradients on disk."""
        return self.offloaded and self.rule is not None

    @property
    def has_master(self) -> bool:
        if self.rule:  # A resident weight in its master's dtype is its own master.
            return self.proxied or self.master_dtype != self.dtype
        return self.proxied and not (self.weights_on_disk or self.kept_as_is)

    @property
    def label(self) -> str:
        return self.params[0].name

    @property
    def gathered_bytes(self) -> int:
        return self.layout.size * self.compute_dtype.size

    def weights(self) -> dict[Tensor, mx.array]:
        return {param: param.read() for param in self.params}

    def put(self, wholes: Mapping[Tensor, mx.array]) -> None:
        for param in self.params:
            param.write(wholes[param])

    def encoding(self, kind: Kind) -> Encoding:
        """How the masters, or one of the moments, are stored."""
        if not (self.lean and self.rule):
            return Encoding()
        if kind == MASTER:
            return Float24()
        signed = LEAN_MOMENTS.get(type(self.rule.optimizer), {}).get(kind.name)
        return Encoding() if signed is None or self.rule.needs != "elements" else Blocks8(signed)

    def moments(self, partition: Partition) -> dict[Kind, Layout]:
        """The optimizer's state that can be sharded, as tensors named "<parameter>/<key>".

        For an elementwise rule they have the parameters' shapes, and so the masters' pieces.
        """
        if partition not in self._moments:
            self._moments[partition] = self._find_moments(partition)
        return self._moments[partition]

    def _find_moments(self, partition: Partition) -> dict[Kind, Layout]:
        groups: dict[Kind, list[Tensor]] = {}
        if self.rule and self.rule.needs != "tree":
            shapes = {param.shape for param in self.params}
            optimizer, dtype = self.rule.optimizer, self.master_dtype
            states = {shape: state_of(optimizer, mx.zeros(shape, dtype)) for shape in shapes}
            for param in self.params:
                for key, value in states[param.shape].items():
                    tensor = Tensor(f"{param.name}/{key}", tuple(value.shape), value.dtype)
                    groups.setdefault(Kind(key, str(value.dtype)), []).append(tensor)
        return {kind: Layout(tensors, partition) for kind, tensors in groups.items()}


@dataclass
class Plan:
    """Everything about a sharded model that is known without touching its values."""

    stage: int
    partition: Partition
    params: list[Param]
    buckets: list[Bucket]
    tile_tokens: int | None = None
    # A user who sets `tile_tokens` vouches that the rows of a batch do not affect each other.
    user_set_tiles: bool = True
    budgets: Sequence[int] = ()  # By rank: the bytes that it was fitted into.
    units: dict[str, list[Bucket]] = field(init=False)

    def __post_init__(self) -> None:
        self.units = {}
        for bucket in self.buckets:
            self.units.setdefault(bucket.unit, []).append(bucket)

    def copy(self) -> "Plan":
        """One whose units may be kept without changing this one."""
        return replace(self, buckets=[replace(bucket) for bucket in self.buckets])

    @property
    def trainable(self) -> list[Bucket]:
        return [bucket for bucket in self.buckets if bucket.rule]

    @property
    def placeholders(self) -> list[Param]:
        """The parameters whose gradients the trainer sees only as placeholders."""
        return [param for bucket in self.trainable if bucket.proxied for param in bucket.params]

    @property
    def offloads(self) -> bool:
        return any(bucket.offloaded for bucket in self.buckets)

    @property
    def float16(self) -> bool:
        return any(bucket.compute_dtype == mx.float16 for bucket in self.buckets)

    @property
    def scales_loss(self) -> bool:
        return self.float16 and self.stage > 1

    def names(self) -> Iterator[tuple[str, Param]]:
        """Every name of every trainable parameter."""
        return ((name, p) for b in self.trainable for p in b.params for name in p.names)


def check_trains(params: list[Param]) -> None:
    if not any(param.trainable for param in params):
        raise ValueError(
            "The model has no trainable parameters. Unfreeze some, or add LoRA layers, before "
            "you wrap the optimizer. For a model that is only run, use sharded_optim.shard."
        )


def make_plan(
    params: list[Param], optimizer: Optimizer, stage: int, partition: Partition, options: Options
) -> Plan:
    _check(params, stage, options)
    # A block that shares a scale must lie within one tensor, and on one rank.
    partition = replace(partition, alignment=BLOCK if options["lean_state"] else ALIGNMENT)
    rules = Rules(optimizer).assign({p: _master_dtype(p, options) for p in params if p.trainable})
    small = _is_small(params)
    groups: dict[Any, list[Param]] = {}
    for param in params:
        proxied = _is_proxied(param, stage, small, options)
        is_buffer = not param.trainable and len(param.shape) < 2
        key = (param.unit, rules.get(param), proxied, str(param.dtype), is_buffer)
        groups.setdefault(key, []).append(param)
    buckets = []
    for (unit, rule, proxied, _, is_buffer), members in groups.items():
        master = _master_dtype(members[0], options)
        compute = _compute_dtype(members[0], options) if proxied else members[0].dtype
        # Resident gradients have usually been averaged already: do not round them again.
        reduce = options["reduce_dtype"] or (compute if proxied else master)
        frozen_matrix = not rule and proxied and not is_buffer
        offloaded = options["offload"] == "all" if rule else frozen_matrix and _offloads(options)
        kept = stage == 2 and not (offloaded and frozen_matrix)
        residence = Residence.KEPT if kept else Residence.TRANSIENT
        layout, residence = Layout(members, partition), residence if proxied else Residence.RESIDENT
        buckets.append(Bucket(unit, members, layout, rule, residence, master, compute, reduce))
        buckets[-1].offloaded = offloaded
    sharded = [bucket.layout for bucket in buckets if bucket.rule and bucket.proxied]
    shards = min(sum(layout.shard_size(r) for layout in sharded) for r in partition.distinct())
    for bucket in buckets:
        bucket.lean = options["lean_state"]
        affordable = bucket.layout.size <= _DEFERRED_SHARE * shards
        bucket.defers_reduce = affordable and isinstance(bucket.params[0].container, Embedding)
    return Plan(stage, partition, params, buckets, options["tile_tokens"] or None)


def _offloads(options: Options) -> bool:
    return options["offload"] != "none"


def _check(params: list[Param], stage: int, options: Options) -> None:
    for param in (param for param in params if param.trainable):
        if not mx.issubdtype(param.dtype, mx.floating):
            raise ValueError(
                f"{param.name} is trainable but is {param}, which has no gradient. Freeze it; "
                "train a quantized model with LoRA."
            )
    scaled = any(_compute_dtype(param, options) == mx.float16 for param in params)
    if as_text(options["reduce_dtype"]) == "float16" and not scaled:
        raise ValueError(
            "reduce_dtype=float16 would underflow without a float16 model's loss scale. Use "
            "bfloat16."
        )
    if options["lean_state"] and isinstance(options["master_dtype"], str):
        raise ValueError(
            "lean_state keeps 24-bit masters, and master_dtype='model' keeps none. Choose one."
        )
    if stage == 1 and _offloads(options):
        raise ValueError(
            "offload needs stage 2 or 3, because stage 1 leaves every weight in the model."
        )
    if stage == 1 and options["tile_tokens"]:
        raise ValueError(
            "tile_tokens needs stage 2 or 3, because stage 1 leaves the model untouched."
        )
    if stage == 1 and options["compute_dtype"] is not None:
        raise ValueError(
            "compute_dtype needs stage 2 or 3, because stage 1 leaves the model untouched. Use "
            "one of those, or cast the model with model.set_dtype."
        )


def _is_proxied(param: Param, stage: int, small: bool, options: Options) -> bool:
    if stage == 1 or not isinstance(param.container, Module):
        return False  # Reads from a plain list or dict cannot be intercepted.
    if isinstance(param.container, BatchNorm) and param.key.startswith("running_"):
        return False  # Forward changes them.
    if _compute_dtype(param, options) != param.dtype:
        return True
    if param.trainable:
        # A resident float16 gradient would underflow again when its loss scale is removed.
        return not small or param.dtype == mx.float16
    # Frozen vectors weigh nothing, and include statistics that a forward pass changes.
    return (stage == 3 or _offloads(options)) and len(param.shape) > 1


def _is_small(params: list[Param]) -> bool:
    trainable = [param for param in params if param.trainable]
    frozen = {id(param.container) for param in params if not param.trainable}
    adapters = all(
        any(id(value) in frozen for *_, value in walk(param.container)) for param in trainable
    )
    share = sum(p.nbytes for p in trainable) / max(1, sum(p.nbytes for p in params))
    return share <= (_ADAPTER_SHARE if adapters else _RESIDENT_SHARE)
