"""The command `sharded_lm.fuse`: `mlx_lm.fuse`, holding one tensor at a time.

The model is written into a draft folder and loaded from there. Only then is `--save-path` touched.
"""

import os
import shutil
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.nn import Module
from mlx_lm import fuse as stock
from mlx_lm import utils

from sharded_lm.compat.reuse import rebound, varied
from sharded_lm.fusing import destination, losses, shards
from sharded_lm.inputs.checks import check_model
from sharded_lm.inputs.errors import InputError, error_lines, printable
from sharded_lm.inputs.weights import check_adapter_folder, load_adapters
from sharded_optim.integration import files

# With less of the tuning than this left, the user is warned.
_ENOUGH_SURVIVES = 0.9


def _load(args: Namespace) -> Any:
    """The base with its adapters, lazily; its tokenizer; and its config."""
    try:
        model, tokenizer, config = utils.load(  # type: ignore[misc]
            args.model, lazy=True, return_config=True, trust_remote_code=args.trust_remote_code
        )
    except Exception as error:  # A damaged config or tokenizer can raise any kind.
        raise InputError(f"cannot load the model {args.model}: {error}") from error
    load_adapters(model, args.adapter_path)
    if args.export_gguf:
        _check_gguf(args, config)
    return model, tokenizer, config


def _weights_in(folder: Path, args: Namespace) -> Module:
    """A lazy model of its own, so that what is read from it stays in no other."""
    model: Module = utils.load_model(folder, lazy=True, trust_remote_code=args.trust_remote_code)[0]
    return model


def _check_gguf(args: Namespace, config: dict[str, Any]) -> None:
    if config.get("quantization") and not args.dequantize:
        raise InputError("--export-gguf: mlx-lm exports no quantized model; add --dequantize")
    if _gguf_file(args).is_dir():
        raise InputError(f"--gguf-path: {_gguf_file(args)} is a folder; name a file")
    parent = _gguf_file(args).parent
    if not parent.is_dir() and parent != Path(args.save_path).resolve():
        raise InputError(f"--gguf-path: there is no folder {parent}; make it first")


def _gguf_file(args: Namespace) -> Path:
    path = Path(args.save_path, args.gguf_path)
    return path.parent.resolve() / path.name


def _write(args: Namespace, loaded: Any, draft: Path) -> None:
    """mlx-lm's own command, into `draft`."""
    gguf = Path(args.gguf_path).name
    drafted = varied(args, save_path=str(draft), gguf_path=gguf, upload_repo=None)
    save = rebound(utils.save, save_model=shards.save_model)
    rebound(stock.main, parse_arguments=lambda: drafted, load=lambda *_, **__: loaded, save=save)()
    try:
        shards.check_loads(draft, args.trust_remote_code)
    except Exception as error:
        raise InputError(
            f"mlx-lm cannot load the fused model as it is ({str(error)[:200]}), so it was not "
            "saved; use the base with --adapter-path"
        ) from error


def _warnings(args: Namespace, base: Path, draft: Path, in_place: bool) -> list[str]:
    found = []
    if senses := " and ".join(losses.dropped_senses(base, draft)):
        if in_place:
            raise InputError(
                f"--save-path: mlx-lm drops the {senses} weights, so fusing into the model's own "
                "folder would destroy them; use a new folder"
            )
        found.append(
            f"mlx-lm drops the {senses} weights of {args.model}, so the fused model reads only "
            "text. Keep the base for other inputs."
        )
    if not args.dequantize:
        model = _weights_in(base, args)
        load_adapters(model, args.adapter_path)
        share = losses.surviving_share(model)
        if share < _ENOUGH_SURVIVES:
            found.append(
                f"About {max(share, 0):.0%} of what the adapters learnt survives, because the "
                "fused layers are quantized again. Fuse the original base with --dequantize, or "
                "use it with --adapter-path."
            )
    return found


def _fuse(args: Namespace) -> None:
    check_model(args.model)
    check_adapter_folder(args.adapter_path)
    folder = Path(args.save_path).resolve()
    loaded = _load(args)
    base = Path(args.model) if os.path.exists(args.model) else utils.hf_repo_to_path(args.model)
    in_place = folder.exists() and folder.samefile(base)
    if not in_place:
        destination.check_replaceable(folder, lambda: _weights_in(base, args))
    with destination.drafting(folder) as draft:
        _write(args, loaded, draft)
        warnings = _warnings(args, base, draft, in_place)
        gguf = _gguf_file(args)
        if args.export_gguf and gguf.parent != folder:
            # It may be on another disk, so it is copied there before anything is replaced.
            with destination.drafting(gguf.parent) as beside:
                shutil.move(draft / gguf.name, beside)
                destination.publish(draft, folder)
                files.publish(beside / gguf.name, gguf)
        else:
            destination.publish(draft, folder)
    print(printable(f"Saved the fused model in {args.save_path}"))
    for warning in warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    if args.upload_repo is not None:
        utils.upload_to_hub(args.save_path, args.upload_repo)


def main(argv: Sequence[str] | None = None) -> None:
    before, limit = sys.argv, mx.set_cache_limit(0)
    # mlx-lm's parser reads no other arguments than these.
    sys.argv = before if argv is None else ["sharded_lm.fuse", *argv]
    try:
        _fuse(stock.parse_arguments())
    except (ValueError, OSError) as error:
        if os.environ.get("SHARDED_OPTIM_TRACEBACK"):
            raise
        sys.exit(error_lines("sharded_lm.fuse", error))
    except KeyboardInterrupt:
        sys.exit("sharded_lm.fuse: interrupted")
    finally:
        sys.argv = before
        mx.set_cache_limit(limit)


if __name__ == "__main__":
    main()
