"""The stages, as policy: which parameters get proxies, and in which dtypes they are held."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.normalization import BatchNorm
from mlx.optimizers.optimizers import Optimizer

from .layout import Layout, Tensor
from .rules import Rule, Rules
from .units import Param, walk

FLOATS = (mx.float32, mx.bfloat16, mx.float16)
# Trainable weights stay resident up to these shares of the model's bytes, so that any
# trainer can save them. Adapters sit beside a frozen layer that they are smaller than.
_RESIDENT_SHARE = 1 / 20
_ADAPTER_SHARE = 1 / 3
# A tied embedding's gradient comes first and last in backward. Holding it whole in between saves
# a reduce-scatter, and is done where it is at most this share of a rank's gradient shards.
_PATIENT_SHARE = 2 / 3

MasterDtype = mx.Dtype | Literal["model"]


@dataclass(frozen=True)
class Precision:
    master: MasterDtype = mx.float32
    compute: mx.Dtype | None = None
    reduce: mx.Dtype | None = None

    def master_of(self, param: Param) -> mx.Dtype:
        wider = param.trainable and not isinstance(self.master, str) and param.dtype.size < 4
        return mx.float32 if wider else param.dtype

    def compute_of(self, param: Param) -> mx.Dtype:
        return self.compute if self.compute is not None and param.dtype in FLOATS else param.dtype


@dataclass(eq=False)
class Bucket:
    """The parameters of one unit that are treated alike, and so share a layout.

    Without proxies a bucket is *resident*: the model holds its real weights. A *kept* bucket
    has proxies, but its gathered pieces stay in captured state from one update to the next.
    """

    unit: str
    params: list[Param]
    layout: Layout
    rule: Rule | None  # None if frozen
    proxied: bool
    kept: bool
    master_dtype: mx.Dtype
    compute_dtype: mx.Dtype
    reduce_dtype: mx.Dtype
    # Whether its whole gradient may wait for that of another use, to be reduce-scattered once.
    patient: bool = False

    @property
    def dtype(self) -> mx.Dtype:
        return self.params[0].dtype

    @property
    def transient(self) -> bool:
        """Whether it is gathered for each use, and released."""
        return self.proxied and not self.kept

    @property
    def label(self) -> str:
        return self.params[0].name

    @property
    def gathered_bytes(self) -> int:
        return self.layout.size * self.compute_dtype.size

    def weights(self) -> dict[Tensor, mx.array]:
        return {param: param.read() for param in self.params}


@dataclass
class Plan:
    """Everything about a sharded model that is known without touching its values."""

    stage: int
    ranks: int
    params: list[Param]
    buckets: list[Bucket]
    units: dict[str, list[Bucket]] = field(init=False)

    def __post_init__(self) -> None:
        self.units = {}
        for bucket in self.buckets:
            self.units.setdefault(bucket.unit, []).append(bucket)

    @property
    def trainable(self) -> list[Bucket]:
        return [bucket for bucket in self.buckets if bucket.rule]

    @property
    def tokens(self) -> list[Param]:
        """The parameters whose gradients the trainer sees only as tokens."""
        return [param for bucket in self.trainable if bucket.proxied for param in bucket.params]

    @property
    def float16(self) -> bool:
        return any(bucket.compute_dtype == mx.float16 for bucket in self.buckets)

    def names(self) -> Iterator[tuple[str, Param]]:
        """Every name of every trainable parameter."""
        return ((name, p) for b in self.trainable for p in b.params for name in p.names)


def make_plan(
    params: list[Param], optimizer: Optimizer, stage: int, ranks: int, precision: Precision
) -> Plan:
    _check(params, stage, precision)
    rules = Rules(optimizer).assign({p: precision.master_of(p) for p in params if p.trainable})
    small = _is_small(params)
    groups: dict[Any, list[Param]] = {}
    for param in params:
        proxied = _is_proxied(param, stage, small, precision)
        is_buffer = not param.trainable and len(param.shape) < 2
        key = (param.unit, rules.get(param), proxied, str(param.dtype), is_buffer)
        groups.setdefault(key, []).append(param)
    buckets = []
    for (unit, rule, proxied, *_), members in groups.items():
        master = precision.master_of(members[0])
        compute = precision.compute_of(members[0]) if proxied else members[0].dtype
        # Resident gradients have usually been averaged already: do not round them again.
        reduce = precision.reduce or (compute if proxied else master)
        layout, kept = Layout(members, ranks), proxied and stage == 2
        buckets.append(Bucket(unit, members, layout, rule, proxied, kept, master, compute, reduce))
    shards = sum(b.layout.shard_size for b in buckets if b.rule and b.proxied)
    for bucket in buckets:
        affordable = bucket.layout.size <= _PATIENT_SHARE * shards
        bucket.patient = affordable and isinstance(bucket.params[0].container, Embedding)
    return Plan(stage, ranks, params, buckets)


def _check(params: list[Param], stage: int, precision: Precision) -> None:
    trainable = [param for param in params if param.trainable]
    if not trainable:
        raise ValueError(
            "The model has no trainable parameters. Unfreeze some, or add LoRA layers, before "
            "you wrap the optimizer."
        )
    for param in trainable:
        if not mx.issubdtype(param.dtype, mx.floating):
            raise ValueError(
                f"{param.name} is trainable but is {param}, which has no gradient. Freeze it; "
                "train a quantized model with LoRA."
            )
    scaled = any(precision.compute_of(param) == mx.float16 for param in params)
    if precision.reduce is not None and precision.reduce == mx.float16 and not scaled:
        raise ValueError(
            "reduce_dtype=float16 would underflow without a float16 model's loss scale. Use "
            "bfloat16."
        )
    if stage == 1 and precision.compute is not None:
        raise ValueError(
            "compute_dtype needs stage 2 or 3, because stage 1 leaves the model untouched. Use "
            "one of those, or cast the model with model.set_dtype."
        )


def _is_proxied(param: Param, stage: int, small: bool, precision: Precision) -> bool:
    if stage == 1 or not isinstance(param.container, Module):
        return False  # Reads from a plain list or dict cannot be intercepted.
    if isinstance(param.container, BatchNorm) and param.key.startswith("running_"):
        return False  # Forward changes them.
    if precision.compute_of(param) != param.dtype:
        return True
    if param.trainable:
        # A resident float16 gradient would underflow again when its loss scale is removed.
        return not small or param.dtype == mx.float16
    # Frozen vectors weigh nothing, and include statistics that a forward pass changes.
    return stage == 3 and len(param.shape) > 1


def _is_small(params: list[Param]) -> bool:
    trainable = [param for param in params if param.trainable]
    frozen = {id(param.container) for param in params if not param.trainable}
    adapters = all(
        any(id(value) in frozen for *_, value in walk(param.container)) for param in trainable
    )
    share = sum(p.nbytes for p in trainable) / max(1, sum(p.nbytes for p in params))
    return share <= (_ADAPTER_SHARE if adapters else _RESIDENT_SHARE)
