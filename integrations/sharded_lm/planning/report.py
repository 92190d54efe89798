"""The planner's answer, as JSON and as text."""

from dataclasses import asdict
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from sharded_lm.planning.planner import MARGIN, Planner
from sharded_optim.integration import machine_memory, size_text

# Bytes a second, at the link's nominal rate. Thunderbolt's is that of versions 3 and 4.
LINKS = {"1 Gbit Ethernet": 1e9 / 8, "10 Gbit Ethernet": 10e9 / 8, "Thunderbolt": 40e9 / 8}
_ADVISED: tuple[str, ...] = ("ranks", "grad_checkpoint", "batch_size", "grad_accumulation_steps")
_ADVISED += ("master_dtype", "lean_state")
_HELD = ("weights", "masters", "optimizer_state", "gradients", "gathered")
_PARTS = (*_HELD, "activations", "logits", "attention", "peak")
# From here on, attention's scores are a large part of a plan that is made on a CPU.
_LONG_ROW = 4096


def report(args: SimpleNamespace) -> dict[str, Any]:
    notes = []
    if args.batch_size % args.ranks:
        asked, args.batch_size = args.batch_size, -(-args.batch_size // args.ranks) * args.ranks
        notes.append(f"{args.ranks} ranks cannot split batch_size {asked}, so it is raised")
    planner = Planner(args, args.memory or args.memory_budget or machine_memory())
    if planner.longest_row is None:
        notes.append("no data was named, so every row is taken to have max_seq_length tokens")
    stages = [0, 2, 3] if args.compute_dtype else [0, 1, 2, 3]
    rows, tokens = planner.batch(args)[0].shape
    if tokens >= _LONG_ROW and mx.default_device() == mx.cpu:
        notes.append(
            "a CPU holds all of attention's scores and Metal does not, so a Mac needs less"
        )
    result = {"model": args.model, "ranks": args.ranks, "memory_bytes": planner.budget}
    result |= {"micro_batch": rows, "tokens": tokens, "notes": notes, "advice": None}
    result["stages"] = {str(stage): _stage(planner, args, stage) for stage in stages}
    if advice := planner.advise(args):
        settings, choice = advice
        result["advice"] = {"zero_stage": choice.stage} | {
            name: getattr(settings, name) for name in _ADVISED
        }
        result["advice"] |= {"peak_bytes": choice.peak_bytes, "bytes_sent": choice.bytes_sent}
        result["advice"] |= {"kept_units": choice.kept_units}
        result["advice"]["iters_factor"] = max(1, args.batch_size // settings.batch_size)
    return result


def _stage(planner: Planner, args: SimpleNamespace, stage: int) -> dict[str, Any]:
    costs, peak = planner.costs(args, stage), planner.peak(args, stage)
    sizes = asdict(costs.held) | asdict(peak)
    sizes["peak"] = sizes.pop("total")
    return {f"{name}_bytes": size for name, size in sizes.items()} | {
        "fits": planner.fits(peak.total),
        "bytes_sent": costs.bytes_sent,
        "seconds": {link: costs.bytes_sent / rate for link, rate in LINKS.items()},
    }


def as_text(result: dict[str, Any]) -> str:
    stages = result["stages"].values()
    rows = {"on each rank": [f"stage {stage}" for stage in result["stages"]]}
    for part in _PARTS:
        label = "gathered units" if part == "gathered" else part.replace("_", " ")
        rows[label] = [size_text(stage[f"{part}_bytes"]) for stage in stages]
    rows["fits"] = ["yes" if stage["fits"] else "no" for stage in stages]
    rows["sent per update"] = [size_text(stage["bytes_sent"]) for stage in stages]
    for link in LINKS:
        rows[f"  {link}"] = [f"{stage['seconds'][link]:,.2f} s" for stage in stages]
    head = (
        f"{result['model']} on {result['ranks']} ranks of {size_text(result['memory_bytes'])}, "
        f"each with a micro-batch of {result['micro_batch']} x {result['tokens']} tokens"
    )
    table = [
        f"{name:<18}" + "".join(f"{cell:>12}" for cell in cells) for name, cells in rows.items()
    ]
    notes = [f"note: {note}" for note in result["notes"]]
    return "\n".join([head, *notes, "", *table, "", *_advice(result)])


def _advice(result: dict[str, Any]) -> list[str]:
    if (advice := result["advice"]) is None:
        return ["Nothing fits, on any number of machines. Lower max_seq_length or num_layers."]
    flags = [f"--zero-stage {advice['zero_stage']}", f"--batch-size {advice['batch_size']}"]
    if advice["grad_accumulation_steps"] > 1:
        flags.append(f"--grad-accumulation-steps {advice['grad_accumulation_steps']}")
    if advice["grad_checkpoint"]:
        flags.append("--grad-checkpoint")
    if advice["master_dtype"] == "model":
        flags.append("--master-dtype model")
    if advice["lean_state"]:
        flags.append("--lean-state")
    if advice["kept_units"]:
        flags.append(f"--memory-budget {result['memory_bytes'] / 1e9:g}GB")
    lines = []
    if more := advice["ranks"] - result["ranks"]:
        lines.append(f"Nothing fits on {result['ranks']} machines: add {more}.")
    kept = f", with {advice['kept_units']} units kept" if advice["kept_units"] else ""
    if advice["iters_factor"] > 1:
        flags.append(f"(and {advice['iters_factor']} times the iters, which count micro-batches)")
    return [
        *lines,
        f"The cheapest settings that fit on {advice['ranks']}, with {MARGIN - 1:.0%} to spare:",
        f"  {' '.join(flags)}",
        f"They peak at {size_text(advice['peak_bytes'])}{kept}, and send "
        f"{size_text(advice['bytes_sent'])} per update.",
    ]
