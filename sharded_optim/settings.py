"""Checking the keywords of `ShardedOptimizer`, and stating them for the ranks to compare."""

import zlib
from dataclasses import dataclass
from importlib import metadata
from numbers import Integral, Real
from typing import Any, Literal

import mlx.core as mx
from mlx.optimizers.optimizers import Optimizer

from .layout import dtype_name
from .memory import fit, footprint, same_arithmetic
from .plan import FLOATS, Plan, Precision, make_plan
from .rules import leaves, own_state
from .units import Param

Stage = Literal[1, 2, 3, "auto"]
DEFAULT_TIMEOUT = 600.0


def is_positive(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and float(value) > 0


def versions() -> dict[str, str]:
    try:
        ours = metadata.version("sharded-optim")
    except metadata.PackageNotFoundError:
        ours = "not installed"
    return {"MLX": str(getattr(mx, "__version__", "")), "sharded-optim": ours}


def _is_dtype(value: Any, allowed: tuple[mx.Dtype, ...]) -> bool:
    return isinstance(value, mx.Dtype) and value in allowed


@dataclass(frozen=True)
class Settings:
    stage: Stage
    precision: Precision
    max_grad_norm: float | None
    memory_budget: float | None
    timeout: float

    def check(self) -> None:
        stage, precision = self.stage, self.precision
        whole = isinstance(stage, Integral) and not isinstance(stage, bool)
        if not (stage in (1, 2, 3) if whole else stage == "auto"):
            raise ValueError(
                f"stage must be 1, 2, 3 or 'auto', not {stage!r}. For no sharding, use the plain "
                "optimizer."
            )
        master = precision.master
        if not (master == "model" if isinstance(master, str) else _is_dtype(master, FLOATS[:1])):
            raise ValueError(f"master_dtype must be mx.float32 or 'model', not {master!r}.")
        for name, dtype in (("compute", precision.compute), ("reduce", precision.reduce)):
            if dtype is not None and not _is_dtype(dtype, FLOATS):
                raise ValueError(
                    f"{name}_dtype must be mx.float32, mx.bfloat16, mx.float16 or None, not "
                    f"{dtype!r}."
                )
        for name in ("max_grad_norm", "memory_budget", "timeout"):
            value = getattr(self, name)
            if not is_positive(value) and (value is not None or name == "timeout"):
                raise ValueError(f"{name} must be a number above 0, not {value!r}.")

    def plan(self, params: list[Param], optimizer: Optimizer, ranks: int, budget: int) -> Plan:
        def plan_for(stage: int) -> Plan:
            return make_plan(params, optimizer, stage, ranks, self.precision)

        if self.stage != "auto":
            stage = int(self.stage)
            # With no budget, refuse only what exceeds the machine before any activations.
            if not self.memory_budget and footprint(plan := plan_for(stage)).total <= budget:
                return plan
            return fit(plan_for, [stage], budget)
        return fit(plan_for, same_arithmetic(params, self.precision.compute), budget)

    def facts(self, params: list[Param], optimizer: Optimizer) -> dict[str, Any]:
        """All that must be the same on every rank, most basic first."""
        facts: dict[str, Any] = {f"the version of {k}": v for k, v in versions().items()}
        facts |= {"the stage": self.stage, "max_grad_norm": self.max_grad_norm}
        facts |= {"whether memory_budget is set": self.memory_budget is not None}
        for name, dtype in vars(self.precision).items():
            facts[f"{name}_dtype"] = dtype_name(dtype) if isinstance(dtype, mx.Dtype) else dtype
        for param in params:
            kind = "trainable" if param.trainable else "frozen"
            facts[f"the parameter {param.name}"] = f"{kind} {param} in unit {param.unit!r}"
        facts["the order of the parameters"] = _short([param.name for param in params])
        for index, leaf in enumerate(leaves(optimizer)):
            prefix = f"optimizer {index}" if leaf is not optimizer else "the optimizer"
            facts[prefix] = type(leaf).__name__
            for key, value in (vars(leaf) | own_state(leaf)).items():
                if not key.startswith("_") and (plain := _plain(value)) is not None:
                    facts[f"{prefix}'s {key}"] = plain
            for key, schedule in getattr(leaf, "_schedulers", {}).items():
                facts[f"{prefix}'s schedule for {key}"] = _sample(schedule)
        return facts


def _short(names: list[str]) -> str:
    return f"hash {zlib.crc32(repr(names).encode()):08x}"


def _plain(value: Any) -> str | None:
    if isinstance(value, mx.array) and value.size == 1:
        value = value.item()
    if isinstance(value, tuple | list):
        return str([_plain(item) for item in value])
    if isinstance(value, Real) and not isinstance(value, bool):
        return f"{float(value):.6g}"
    return str(value) if isinstance(value, bool | str) else None


def _sample(schedule: Any) -> str:
    """A few values, rounded: machines may differ in the last bit."""
    values = []
    for step in (0, 1, 10, 100, 1000, 100_000):
        try:
            values.append(f"{float(schedule(mx.array(step, mx.uint64))):.4g}")
        except (IndexError, ValueError):  # A table that ends with the run.
            break
    return ", ".join(values)
