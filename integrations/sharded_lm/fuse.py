"""The command `sharded_lm.fuse`: `mlx_lm.fuse`, holding one tensor at a time."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.nn import Module
from mlx.utils import tree_flatten
from mlx_lm import fuse as stock
from mlx_lm import utils

from sharded_lm.compat.reuse import rebound
from sharded_lm.inputs.checks import check_model
from sharded_lm.inputs.errors import InputError, error_lines
from sharded_optim.integration import files, write_lazy

_INDEX = "model.safetensors.index.json"


def _save_model(folder: Path, model: Module, **_: Any) -> None:
    """The files of `mlx_lm.utils.save_model`. The model is left with lazy reads of them."""
    shards = utils.make_shards(dict(tree_flatten(model.parameters())))
    count = len(shards)
    names = [f"model-{n:05d}-of-{count:05d}.safetensors" for n in range(1, count + 1)]
    names = names if count > 1 else ["model.safetensors"]
    sizes = {"total_size": sum(array.nbytes for shard in shards for array in shard.values())}
    sizes["total_parameters"] = utils.get_total_parameters(model)
    places = {key: name for name, shard in zip(names, shards) for key in shard}
    # mlx-lm would load an earlier model's other files as well, over ours.
    for stale in {path.name for path in folder.glob("model*.safetensors")} - set(names):
        raise InputError(f"--save-path: {folder} holds {stale} of another model; use a new folder")
    model.apply(lambda _: mx.array([]))
    # A file is replaced only when all are whole, since they may be the base's own.
    drafts = [folder / f".{name}" for name in names]
    try:
        for draft, shard in zip(drafts, shards):
            write_lazy(draft, shard)
        for draft, name in zip(drafts, names):
            files.publish(draft, folder / name)
            model.load_weights(str(folder / name), strict=False)
    finally:
        for draft in filter(Path.exists, drafts):
            draft.unlink()
    index = {"metadata": sizes, "weight_map": dict(sorted(places.items()))}
    files.write_text(folder / _INDEX, json.dumps(index, indent=4))


def _load(model: str, **keywords: Any) -> Any:
    check_model(model)
    if not Path(adapters := keywords["adapter_path"], "adapter_config.json").is_file():
        raise InputError(
            f"--adapter-path: {adapters} holds no adapter_config.json; name a run's folder"
        )
    return utils.load(model, **keywords, lazy=True)


def main(argv: Sequence[str] | None = None) -> None:
    before, limit = sys.argv, mx.set_cache_limit(0)
    # mlx-lm's parser reads no other arguments than these.
    sys.argv = before if argv is None else ["sharded_lm.fuse", *argv]
    try:
        rebound(stock.main, load=_load, save=rebound(utils.save, save_model=_save_model))()
    except (ValueError, OSError) as error:
        sys.exit(error_lines("sharded_lm.fuse", error))
    finally:
        sys.argv = before
        mx.set_cache_limit(limit)


if __name__ == "__main__":
    main()
