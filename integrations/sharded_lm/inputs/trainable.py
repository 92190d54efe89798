"""`--trainable`: parameters to train besides those that mlx-lm has chosen."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

import mlx.core as mx
from mlx.nn import Module
from mlx.utils import tree_flatten

from sharded_lm.compat.adapters import bases_of, needs_merging
from sharded_lm.inputs.errors import InputError, nearest, quote


def unfreeze(model: Module, patterns: Sequence[str] | None) -> None:
    """A pattern names parameters, or modules with all that is in them."""
    places = {
        f"{path}.{key}".lstrip("."): (module, key)
        for path, module in Module.named_modules(model)
        for key, value in module.items()
        if isinstance(value, mx.array) and not key.startswith("_")
    }
    for pattern in patterns or ():
        names = [n for n in places if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
        if not names:
            ends = (n for n in places if f".{pattern.lower()}." in f".{n.lower()}.")
            match = min(ends, key=len, default=None) or nearest(pattern, places)
            fix = f"did you mean {match}?" if match else "name it as model.parameters() does"
            raise InputError(f"--trainable: {quote(pattern)} names no parameter; {fix}")
        for name in names:
            module, key = places[name]
            if is_quantized(module):
                raise InputError(
                    f"--trainable: {name} is quantized, and has no gradient; narrow the pattern, "
                    "or start from a model that is not quantized"
                )
            if mx.issubdtype(module[key].dtype, mx.floating):
                module.unfreeze(keys=key, recurse=False)
    if not tree_flatten(Module.trainable_parameters(model)):
        raise InputError(
            "lora_parameters.keys names no layer of this model; write each as it is named inside a "
            "block, such as self_attn.q_proj"
        )
    if patterns and needs_merging(model) and any(map(is_quantized, bases_of(model))):
        raise InputError(
            "--trainable: mlx-lm loads adapters with other weights only if they are merged, and a "
            "quantized base would round the adapters away; start from a model that is not quantized"
        )


def is_quantized(module: Module) -> bool:
    return "scales" in module and hasattr(module, "bits")
