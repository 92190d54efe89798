"""What takes most of a run's memory, time and writes, and the key that changes each."""

from collections.abc import Collection
from dataclasses import asdict
from typing import Any

from sharded_lm.planning.planner import Planner
from sharded_lm.planning.set_up import Choice, SetUp
from sharded_lm.planning.whole_run import WholeRun

_EXPERTS = "lora_parameters.keys, since the adapters are on every expert"
_TIME = {
    "compute": ("arithmetic", "num_layers, epochs or max_seq_length"),
    "link": ("the link", "grad_accumulation_steps"),
    "disk": ("the disk", "grad_accumulation_steps or offload_dir"),
    "host": ("building each step", "batch_size"),
}


def of_memory(planner: Planner, set_up: SetUp, kept: Collection[str] = ()) -> dict[str, Any]:
    """The buckets with the labels `kept` stay gathered."""
    buckets = planner.plan(set_up).buckets
    kept_bytes = sum(b.gathered_bytes for b in buckets if b.transient and b.label in kept)
    spares = planner.spares(planner.peaks(set_up))
    rank = spares.index(min(spares))
    held, peak = planner.costs(set_up, rank).held, planner.peak(set_up, rank)
    state = "lean_state or offload" if planner.args.fine_tune_type == "full" else "num_layers"
    parts = {
        "the weights": (held.weights + kept_bytes, "memory_budget or offload"),
        "the training state": (
            held.masters + held.optimizer_state + held.gradients,
            _EXPERTS if _adapts_experts(planner, set_up) else state,
        ),
        "the weights in use": (held.gathered, "units, or a quantized model"),
        "activations": (peak.activations, "max_seq_length or num_layers"),
        "attention": (peak.attention, "max_seq_length"),
        "the logits": (peak.logits, "tile_tokens"),
    }
    return _largest(parts)


def of_time(choice: Choice) -> dict[str, Any]:
    part, key = _TIME[choice.times.bound_by]
    return {"part": part, "seconds": asdict(choice.times)[choice.times.bound_by], "key": key}


def of_writes(planner: Planner, choice: Choice, run: WholeRun) -> dict[str, Any]:
    saves = "save_every or keep_checkpoints"
    if _adapts_experts(planner, choice.set_up):
        saves = f"save_every, or {_EXPERTS}"
    parts = {
        "saves": (run.saved, saves),
        "the training state": (
            run.updates * choice.bytes_written,
            "grad_accumulation_steps or lean_state",
        ),
        "scratch files": (run.space, "offload_dir"),
    }
    return _largest(parts)


def _largest(parts: dict[str, tuple[int, str]]) -> dict[str, Any]:
    """Each part has its bytes, and the key that changes them."""
    part = max(parts, key=lambda name: parts[name][0])
    return {"part": part, "bytes": parts[part][0], "key": parts[part][1]}


def _adapts_experts(planner: Planner, set_up: SetUp) -> bool:
    """Whether most that is trained are adapters with an axis of experts."""
    trained = [param for param in planner.plan(set_up).params if param.trainable]
    stacked = (param for param in trained if "lora_" in param.name and len(param.shape) > 2)
    return 2 * sum(param.nbytes for param in stacked) > sum(param.nbytes for param in trained)
