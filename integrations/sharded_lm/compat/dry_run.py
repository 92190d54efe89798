"""mlx-lm's own set-up and trainer, stopped before they compute anything."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm import utils
from mlx_lm.tuner import trainer

from sharded_lm.compat.attention import attention_that_trains
from sharded_lm.compat.recurrence import recurrence_that_fits
from sharded_lm.compat.reuse import rebound, upstream_changed, varied
from sharded_lm.compat.trainer import set_up


class _Compiled(Exception):
    """Leaves the trainer with its compiled step, and the state that the step captures."""


def set_up_on_paper(
    folder: Path, tensors: dict[str, mx.array], args: SimpleNamespace
) -> dict[str, Any]:
    """The keywords that `mlx_lm.lora` would give its trainer, if the files held `tensors`."""
    load = rebound(
        utils.load_model,
        glob=SimpleNamespace(glob=lambda _: ["headers"]),
        mx=varied(mx, load=lambda _: dict(tensors)),
    )
    trust = {"trust_remote_code": True} if args.trust_remote_code else {}
    model, _ = load(folder, lazy=True, **trust)
    return set_up(model, args, quiet=True)


def tensors_from_config(folder: Path) -> dict[str, mx.array]:
    """What `mlx_lm.convert` would have put in the model's files. Nothing is evaluated."""
    config = utils.load_config(folder)
    if not hasattr(utils, "_get_classes"):
        raise upstream_changed("utils has no `_get_classes`")
    model_class, args_class = utils._get_classes(config)
    model, inner = model_class(args_class.from_dict(config)), config.get("text_config") or {}
    named = (where.get(key) for where in (config, inner) for key in ("torch_dtype", "dtype"))
    dtype = getattr(mx, next(filter(None, named), "bfloat16"))
    casts = getattr(model, "cast_predicate", lambda _: True)

    def cast(path: str, value: mx.array) -> mx.array:
        is_float = mx.issubdtype(value.dtype, mx.floating)
        return value.astype(dtype) if is_float and casts(path) else value

    model.update(tree_map_with_path(cast, model.parameters()))
    if how := config.get("quantization"):
        # The config lists the layers that have settings of their own, but not those left out.
        by_tail = {_tail(name): own for name, own in how.items() if "vision" not in name}
        wanted = getattr(model, "quant_predicate", None) or (lambda *_: True)

        def quantizes(path: str, module: Any) -> Any:
            if (own := how.get(path, by_tail.get(_tail(path)))) is not None:
                return own
            if not hasattr(module, "to_quantized") or module.weight.shape[-1] % how["group_size"]:
                return False
            return bool(wanted(path, module))

        mode = how.get("mode", "affine")
        nn.quantize(model, how["group_size"], how["bits"], mode=mode, class_predicate=quantizes)
    elif config.get("quantization_config") or inner.get("quantization_config"):
        raise ValueError(
            "The config alone does not say how this model is quantized. Download its weights."
        )
    return dict(tree_flatten(model.parameters()))


def _tail(path: str) -> str:
    """A checkpoint and mlx-lm may nest a multimodal model's blocks under other names."""
    return re.sub(r"^((model|language_model)\.)+", "", path)


@contextlib.contextmanager
def as_trained(keywords: dict[str, Any], sharded: bool, sketch: bool) -> Iterator[None]:
    """Around a trace: what a run with these keywords would have around its trainer."""
    model, longest = keywords["model"], keywords["args"].max_seq_length
    with (
        attention_that_trains(model, longest, sharded, sketch),
        recurrence_that_fits(model, sharded, sketch),
    ):
        yield


def compiled_step(keywords: dict[str, Any], optimizer: Any) -> tuple[Any, ...]:
    def leave(step: Any, inputs: Any, outputs: Any) -> None:
        raise _Compiled(mx.compile(step, inputs, outputs), outputs)

    mx.enable_compile()  # An uncompiled update would evaluate the step.
    try:
        rebound(trainer.train, mx=varied(mx, compile=leave))(**keywords | {"optimizer": optimizer})
    except _Compiled as found:
        return found.args
    raise upstream_changed("the trainer compiles no step for the planner to trace")
