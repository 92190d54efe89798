"""A model's weights files, written and read one tensor at a time."""

import json
import re
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm import utils

from sharded_lm.compat.reuse import rebound, varied
from sharded_lm.inputs.errors import InputError
from sharded_optim.integration import files, finish_loads, write_lazy

INDEX = "model.safetensors.index.json"
# Loading may change a weight by this share, as when rows that were normalized are so again.
_HARMLESS_CHANGE = 0.02
_SENSES = {"vision": re.compile("vision|visual"), "audio": re.compile("audio")}


def weights_files(folder: Path) -> list[Path]:
    """Those that mlx-lm loads."""
    return sorted(folder.glob("model*.safetensors"))


def stored_weights(folder: Path) -> dict[str, mx.array]:
    """Lazily, and under the names that they have in the files."""
    weights: dict[str, mx.array] = {}
    for file in weights_files(folder):
        arrays: Any = mx.load(str(file))
        weights |= arrays
    return weights


def dropped_senses(base: Path, fused: Path) -> list[str]:
    """mlx-lm's models read only text, and most discard the other weights as they load."""
    before, after = (" ".join(stored_weights(folder)) for folder in (base, fused))
    return [
        sense
        for sense, names in _SENSES.items()
        if names.search(before) and not names.search(after)
    ]


def save_weights(folder: Path, weights: dict[str, mx.array], parameters: int) -> None:
    """The files of `mlx_lm.utils.save_model`. `weights` is emptied.

    Nothing else may hold the lazy arrays that they are made from, or it would keep each in memory.
    """
    shards = utils.make_shards(weights)
    weights.clear()
    count = len(shards)
    if count == 1:
        names = ["model.safetensors"]
    else:
        names = [f"model-{n:05d}-of-{count:05d}.safetensors" for n in range(1, count + 1)]
    sizes = {"total_size": sum(array.nbytes for shard in shards for array in shard.values())}
    sizes["total_parameters"] = parameters
    places = {key: name for name, shard in zip(names, shards) for key in shard}
    for name, shard in zip(names, shards):
        write_lazy(folder / name, shard)
    index = {"metadata": sizes, "weight_map": dict(sorted(places.items()))}
    files.write_text(folder / INDEX, json.dumps(index, indent=4))


def check_loads(folder: Path, trust_remote_code: bool) -> None:
    """Refuse `folder` unless mlx-lm loads from it the weights that are stored there."""
    try:
        _compare_loaded(folder, trust_remote_code)
    except Exception as error:  # An architecture's loader can raise any kind.
        raise InputError(
            f"mlx-lm cannot load the fused model as it is ({str(error)[:200]}), so it was not "
            "saved; use the base with --adapter-path"
        ) from error


def _compare_loaded(folder: Path, trust_remote_code: bool) -> None:
    """Some architectures convert weights as they load them, and may do so a second time."""
    stored = stored_weights(folder)
    load = rebound(utils.load_model, mx=varied(mx, load=lambda _: dict(stored)))
    model = load(folder, lazy=True, trust_remote_code=trust_remote_code)[0]
    loaded = dict(tree_flatten(model.parameters()))
    del model  # It would keep each weight that is compared.
    converted = [name for name in loaded if name in stored and loaded[name] is not stored[name]]
    for name in converted:
        want, got = stored.pop(name).astype(mx.float32), loaded.pop(name)
        finish_loads([want, got])
        if mx.linalg.norm(got - want) > _HARMLESS_CHANGE * mx.linalg.norm(want):
            raise ValueError(f"it changes {name} as it loads it")
