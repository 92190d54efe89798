"""Each option, declared once.

An entry of `Options` is a keyword of `ShardedOptimizer`, with its default and its check. The
commands' flag and YAML key, and the rows in the manual, are made from it too.
"""

import enum
import math
import os
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Annotated, Any, Literal, TypedDict

import mlx.core as mx

from ..layout.pieces import dtype_name
from ..layout.units import Units
from .sizes import SIZE_EXAMPLES, parse_size

FLOATS = (mx.float32, mx.bfloat16, mx.float16)
Stage = Literal[1, 2, 3, "auto"]


class Values(enum.Enum):
    """What an option takes, if not one of a few choices."""

    NUMBER = "a number above 0"
    SECONDS = "a number of seconds above 0"
    SIZE = "a size above 0"
    COUNT = "a whole number, 0 or more"
    PATTERN = "patterns of dotted names"
    SWITCH = "true or false"
    PATH = "a folder's path"
    SHARES = "a number above 0 for each rank"


@dataclass(frozen=True)
class Option:
    default: Any
    values: Values | tuple[Any, ...]
    meaning: str
    per_rank: bool = False  # Whether the ranks may differ in it.
    hint: str = ""  # Added to the error for a wrong value.

    def accepts(self, value: Any) -> bool:
        if (value is None and self.default is None) or self.values is Values.PATTERN:
            return True  # Patterns are checked against the model.
        if self.values is Values.SWITCH or isinstance(value, bool):
            return self.values is Values.SWITCH and isinstance(value, bool)
        if isinstance(self.values, tuple):
            kind = next((k for k in (Integral, str) if isinstance(value, k)), type(value))
            return any(isinstance(choice, kind) and choice == value for choice in self.values)
        if self.values is Values.PATH:
            return isinstance(value, str | os.PathLike)
        if self.values is Values.SHARES:
            numbers = list(value) if isinstance(value, list | tuple) else [None]
            return all(isinstance(n, Real) and 0 < float(n) < math.inf for n in numbers)
        if self.values is Values.COUNT:
            return isinstance(value, Integral) and int(value) >= 0
        return isinstance(value, Real) and float(value) > 0


class Options(TypedDict, total=False):
    stage: Annotated[
        Stage,
        Option(
            3,
            (1, 2, 3, "auto"),
            "1 shards masters and optimizer state, 2 also gradients, 3 also weights. auto chooses "
            "one that fits",
            hint=" For no sharding, use the plain optimizer.",
        ),
    ]
    master_dtype: Annotated[
        mx.Dtype | Literal["model"],
        Option(mx.float32, (mx.float32, "model"), "The dtype in which weights are updated"),
    ]
    compute_dtype: Annotated[
        mx.Dtype | None, Option(None, FLOATS, "Gather and use weights in this dtype, not their own")
    ]
    reduce_dtype: Annotated[
        mx.Dtype | None, Option(None, FLOATS, "Sum gradients in this dtype, not the compute dtype")
    ]
    max_grad_norm: Annotated[
        float | None, Option(None, Values.NUMBER, "Clip the gradients to this global norm")
    ]
    memory_budget: Annotated[
        float | str | None,
        Option(
            None,
            Values.SIZE,
            "The bytes that a rank may use",
            per_rank=True,
            hint=f" Give {SIZE_EXAMPLES}.",
        ),
    ]
    timeout: Annotated[
        float, Option(600.0, Values.SECONDS, "Stop after this long with no progress", per_rank=True)
    ]
    units: Annotated[
        Units | None, Option(None, Values.PATTERN, "What is gathered together, if not each block")
    ]
    lean_state: Annotated[
        bool, Option(False, Values.SWITCH, "Hold masters in 24 bits, and moments in 8")
    ]
    offload: Annotated[
        Literal["none", "frozen", "all"],
        Option(
            "none",
            ("none", "frozen", "all"),
            "What stays on this rank's disk: nothing, frozen weights, or all training state too",
        ),
    ]
    offload_dir: Annotated[
        str | os.PathLike[str] | None,
        Option(None, Values.PATH, "Where offloaded state goes, if not the temporary folder", True),
    ]
    shares: Annotated[
        Sequence[float] | None,
        Option(None, Values.SHARES, "Each rank's part of the shards, if they are not to be equal"),
    ]
    tile_tokens: Annotated[
        int | None,
        Option(None, Values.COUNT, "About the most tokens that a block computes at once. 0 is off"),
    ]


OPTIONS: dict[str, Option] = {k: v.__metadata__[0] for k, v in Options.__annotations__.items()}


def with_defaults(given: Mapping[str, Any]) -> Options:
    for name in given.keys() - OPTIONS.keys():
        raise TypeError(f"ShardedOptimizer got an unexpected keyword argument {name!r}")
    options = {name: given.get(name, option.default) for name, option in OPTIONS.items()}
    for name, value in options.items():
        if OPTIONS[name].values is Values.SIZE and isinstance(value, str):
            options[name] = parse_size(value) or value  # `check_options` reports other text.
    return typing.cast(Options, options)


def check_options(options: Options) -> None:
    for name, value in options.items():
        if not (option := OPTIONS[name]).accepts(value):
            raise ValueError(f"{name} must be {allowed(option)}, not {value!r}.{option.hint}")


def allowed(option: Option) -> str:
    if isinstance(option.values, Values):
        return option.values.value
    choices = [*option.values, None] if option.default is None else option.values
    *rest, last = (repr(choice).replace("mlx.core.", "mx.") for choice in choices)
    return f"{', '.join(rest)} or {last}"


def as_text(value: Any) -> Any:
    """A value as a config file would hold it."""
    return dtype_name(value) if isinstance(value, mx.Dtype) else value
