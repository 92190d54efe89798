"""Settings that train as in mlx-lm, but probably not as the user meant."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
from mlx.nn import Module
from mlx_lm.tuner.utils import build_schedule

from sharded_lm.compat.adapters import adapters_of

# For each of MLX's schedules that has one, the place of its number of steps among its arguments.
_STEPS_ARGUMENT = {"cosine_decay": 1, "linear_schedule": 2, "step_decay": 2}


def notes(args: SimpleNamespace, model: Module) -> Iterator[str]:
    """`model` has its adapters."""
    if keys := _unmatched_keys(args, model):
        yield (
            f"lora_parameters.keys: no adapter was made for {', '.join(keys)}, as the blocks "
            "that are trained have no such layer"
        )
    if note := _unfinished_schedule(args):
        yield note


def _unmatched_keys(args: SimpleNamespace, model: Any) -> list[str]:
    """mlx-lm looks for a key inside each block that it trains, and from the model's root."""
    keys = (args.lora_parameters or {}).get("keys")
    if not keys:
        return []
    matched = {path for module in (model, *model.layers) for path in adapters_of(module)}
    return [key for key in keys if key not in matched]


def _unfinished_schedule(args: SimpleNamespace) -> str | None:
    schedule, accumulation = args.lr_schedule, args.grad_accumulation_steps
    updates = args.iters // accumulation
    if not schedule or accumulation == 1 or updates < 1:
        return None
    steps = schedule.get("warmup") or 0
    if schedule["name"] in _STEPS_ARGUMENT:
        steps = max(steps, schedule["arguments"][_STEPS_ARGUMENT[schedule["name"]]])
    if steps <= updates:
        return None
    last = float(build_schedule(schedule)(mx.array(updates - 1)))
    return (
        f"lr_schedule counts updates, and {args.iters:,} iterations make only {updates:,}, so the "
        f"rate ends at {last:.3g}. If its {steps:,} steps were meant as iterations, divide them "
        f"by grad_accumulation_steps, {accumulation}"
    )
