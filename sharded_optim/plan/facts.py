"""All that must be the same on every rank, in words for the ranks to compare."""

import zlib
from importlib import metadata
from numbers import Real
from typing import Any

import mlx.core as mx
from mlx.optimizers import Optimizer

from ..compat.library import schedules
from ..layout.units import Param
from .options import OPTIONS, Options, as_text
from .rules import inner_optimizers, own_state


def versions() -> dict[str, str]:
    try:
        ours = metadata.version("sharded-optim")
    except metadata.PackageNotFoundError:
        ours = "not installed"
    return {"MLX": str(getattr(mx, "__version__", "")), "sharded-optim": ours}


def facts_of(options: Options, params: list[Param], optimizer: Optimizer) -> dict[str, Any]:
    """The most basic come first, because only the first difference is reported."""
    facts: dict[str, Any] = {f"the version of {k}": v for k, v in versions().items()}
    for name, value in options.items():
        if name == "memory_budget":
            facts[f"whether {name} is set"] = value is not None
        elif name == "shares":
            facts[name] = _plain(value) if value else value
        # What `units` chose is compared, with each parameter.
        elif name != "units" and not OPTIONS[name].per_rank:
            facts["the stage" if name == "stage" else name] = as_text(value)
    for param in params:
        kind = "trainable" if param.trainable else "frozen"
        facts[f"the parameter {param.name}"] = f"{kind} {param} in unit {param.unit!r}"
    order = repr([param.name for param in params])
    facts["the order of the parameters"] = f"hash {zlib.crc32(order.encode()):08x}"
    for index, leaf in enumerate(inner_optimizers(optimizer)):
        prefix = f"optimizer {index}" if leaf is not optimizer else "the optimizer"
        facts[prefix] = type(leaf).__name__
        for key, value in (vars(leaf) | own_state(leaf)).items():
            plain = None if key.startswith("_") else _plain(value)
            if plain is not None:
                facts[f"{prefix}'s {key}"] = plain
        for key, schedule in schedules(leaf).items():
            facts[f"{prefix}'s schedule for {key}"] = _sample(schedule)
    return facts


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
