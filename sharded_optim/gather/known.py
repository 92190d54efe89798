"""Which modules are known to treat each token alone, or each row.

No trial can show that. A router with a capacity mixes tokens only in long rows, and another module
may do so only for some values. So classes are listed by name, and tests establish the lists. This
file lists MLX's classes. A package adds its own through the entry point `sharded_optim.known`.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata

from mlx.nn import Module

from .functional.blueprint import Blueprint, plain_class
from .functional.call import known_surroundings
from .functional.effects import Impure

_OUR_PACKAGE, *_ = __name__.split(".")


@dataclass(frozen=True)
class Known:
    """A package's list. A class is named with its file, as in "mlx.nn.layers.linear.Linear"."""

    # Classes that work along the last axis alone, if the modules inside them do.
    token_classes: frozenset[str]
    # Files in which every class treats each row of a batch alone, and lets a token see only those
    # before it. And other classes that do.
    row_files: frozenset[str] = frozenset()
    row_classes: frozenset[str] = frozenset()
    # The packages whose functions those classes call. A function from any other is a patch.
    packages: frozenset[str] = frozenset()


def class_names(package: str, by_file: dict[str, str]) -> frozenset[str]:
    """From the names in each of a package's files, with spaces between them."""
    return frozenset(
        f"{package}.{file}.{name}" for file, names in by_file.items() for name in names.split()
    )


MLX = Known(
    token_classes=class_names(
        "mlx.nn.layers",
        {
            "activations": "GELU ReLU ReLU2 SiLU Sigmoid Softmax Tanh",
            "containers": "Sequential",
            "dropout": "Dropout",
            "linear": "Identity Linear",
            "normalization": "LayerNorm RMSNorm",
            "quantized": "QuantizedLinear",
        },
    ),
    row_classes=class_names(
        "mlx.nn.layers",
        {
            "convolution": "Conv1d",
            "embedding": "Embedding",
            "positional_encoding": "RoPE",
            "quantized": "QuantizedEmbedding",
        },
    ),
    packages=frozenset({"mlx", "numpy", *sys.stdlib_module_names}),
)


@functools.cache
def all_known() -> Known:
    """MLX's list, joined with those of the installed packages."""
    lists = [MLX, *(point.load() for point in metadata.entry_points(group="sharded_optim.known"))]
    return Known(
        frozenset().union(*(one.token_classes for one in lists)),
        frozenset().union(*(one.row_files for one in lists)),
        frozenset().union(*(one.row_classes for one in lists)),
        frozenset().union(*(one.packages for one in lists)),
    )


def treats_tokens_alone(module: Module) -> bool:
    """Whether its result for a token depends only on that token, wherever in a batch it lies.

    A token is a vector along the last axis. Dropout counts, though its masks follow the layout.
    """
    return is_token_class(plain_class(module)) and _is_known(module, is_token_class)


def treats_rows_alone(module: Module) -> bool:
    """Whether its result for a row of a batch depends only on that row."""
    return _is_known(module, _is_row_class)


def is_token_class(kind: type) -> bool:
    """Whether the class is listed. A module of it may still hold others that are not."""
    return _name_of(kind) in all_known().token_classes


def _is_row_class(kind: type) -> bool:
    known = all_known()
    listed = _name_of(kind) in known.row_classes or _original(kind).__module__ in known.row_files
    return listed or is_token_class(kind)


def _is_known(module: Module, is_listed: Callable[[type], bool]) -> bool:
    """Whether every module in it is listed, and none of the code that they run is patched."""
    blueprint = Blueprint(module)
    if not all(is_listed(plain_class(inner)) for inner in blueprint.modules):
        return False
    try:
        return known_surroundings(blueprint.others).packages <= all_known().packages
    except Impure:
        return False


def _name_of(kind: type) -> str:
    kind = _original(kind)
    return f"{kind.__module__}.{kind.__qualname__}"


def _original(kind: type) -> type:
    """The planner watches modules through subclasses, which must count as the run's classes do."""
    return next(base for base in kind.__mro__ if not base.__module__.startswith(f"{_OUR_PACKAGE}."))
