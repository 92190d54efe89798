"""The planner's answer, as text."""

from typing import Any

from sharded_lm.inputs.errors import printable
from sharded_lm.planning.flags import as_flags
from sharded_lm.planning.planner import MARGIN
from sharded_lm.planning.report import LINKS
from sharded_optim.integration import size_text

_HELD = ("weights", "masters", "optimizer_state", "gradients", "gathered")
_PARTS = (*_HELD, "activations", "logits", "attention", "peak")
_BAR = 40


def as_text(result: dict[str, Any]) -> str:
    stages = result["stages"].values()
    budgets = result["memory_by_rank"]
    alike = len(set(budgets)) == 1
    rows = {"on each rank" if alike else "on the fullest": [f"stage {s}" for s in result["stages"]]}
    for part in _PARTS:
        label = "gathered units" if part == "gathered" else part.replace("_", " ")
        rows[label] = [size_text(stage[f"{part}_bytes"]) for stage in stages]
    rows["fits"] = ["yes" if stage["fits"] else "no" for stage in stages]
    if result["ranks"] > 1:
        rows["sent per update"] = [size_text(stage["bytes_sent"]) for stage in stages]
        for link in LINKS:
            rows[f"  {link}"] = [f"{stage['seconds'][link]:,.2f} s" for stage in stages]
    sizes = " and ".join(map(size_text, budgets[:1] if alike else budgets))
    head = (
        f"{printable(result['model'])} on {_count(result['ranks'], 'rank')} of {sizes}, with a "
        f"micro-batch of {result['micro_batch']} x {result['tokens']} tokens"
    )
    table = [
        f"{name:<18}" + "".join(f"{cell:>12}" for cell in cells) for name, cells in rows.items()
    ]
    notes = [f"note: {note}" for note in result["notes"]]
    return "\n".join([head, *notes, "", *table, "", *_advice(result), *_disk(result["disk"])])


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def _advised_flags(advice: dict[str, Any]) -> list[str]:
    options = {"zero_stage": advice["zero_stage"], "batch_size": advice["batch_size"]}
    if advice["grad_accumulation_steps"] > 1:
        options["grad_accumulation_steps"] = advice["grad_accumulation_steps"]
    if advice["grad_checkpoint"]:
        options["grad_checkpoint"] = True
    if advice["master_dtype"] == "model":
        options["master_dtype"] = "model"
    if advice["lean_state"]:
        options["lean_state"] = True
    if advice["offload"] != "none":
        options["offload"] = advice["offload"]
    if advice["shares"]:
        options["shares"] = ",".join(f"{share:g}" for share in advice["shares"])
    if advice["kept_units"]:
        sizes = [f"{budget / 1e9:g}GB" for budget in advice["memory_by_rank"]]
        options["memory_budget"] = sizes[0]
        if len(set(sizes)) > 1:
            options["memory_budget"] += " (each rank its own)"
    return as_flags(options)


def _advice(result: dict[str, Any]) -> list[str]:
    longest = f"Rows of up to {result['longest_row']:,} tokens fit."
    if (advice := result["advice"]) is None:
        nothing = "Nothing fits, on any number of machines. Lower max_seq_length or num_layers."
        return [nothing, longest] if result["longest_row"] else [nothing]
    flags = _advised_flags(advice)
    lines = []
    if more := advice["ranks"] - result["ranks"]:
        lines.append(f"Nothing fits on {_count(result['ranks'], 'machine')}: add {more}.")
    kept = f", with {_count(advice['kept_units'], 'unit')} kept" if advice["kept_units"] else ""
    if advice["iters_factor"] > 1:
        flags.append(f"(and {advice['iters_factor']} times the iters, which count micro-batches)")
    return [
        *lines,
        f"The fastest settings that fit on {advice['ranks']}, with {MARGIN - 1:.0%} to spare:",
        f"  {' '.join(flags)}",
        f"They peak at {size_text(advice['peak_bytes'])}{kept}, and send "
        f"{size_text(advice['bytes_sent'])} per update. {longest}",
        "",
        *_bars(advice),
    ]


def _bars(advice: dict[str, Any]) -> list[str]:
    """█ is used, ░ is free, and ▓ is more than the machine has."""
    stock = advice["stock_peak_bytes"]
    bytes_per_cell = max(stock, *advice["memory_by_rank"]) / _BAR
    ranks = list(zip(advice["peak_by_rank"], advice["memory_by_rank"]))
    if len(set(ranks)) == 1:
        shown = {"each rank": ranks[0]}
    else:
        shown = {f"rank {rank}": sizes for rank, sizes in enumerate(ranks)}
    lines = []
    for name, (peak, budget) in shown.items():
        for label, size in ((name, peak), ("  stock", stock)):
            used = max(1, round(size / bytes_per_cell))
            room = max(1, round(budget / bytes_per_cell))
            bar = "█" * min(used, room) + "░" * (room - used) + "▓" * (used - room)
            verdict = ": does not fit" if size > budget else ""
            lines.append(
                f"{label:<10}{bar:<{_BAR}}  {size_text(size)} of {size_text(budget)}{verdict}"
            )
    return lines


def _disk(disk: dict[str, Any] | None) -> list[str]:
    if not disk:
        return []
    space, read, written, run = (
        size_text(disk[f"{name}_bytes"]) for name in ("space", "read", "written", "run_written")
    )
    rates = f"{size_text(disk['read_rate'])}/s and {size_text(disk['write_rate'])}/s"
    return [
        "",
        f"Offloading takes {space} of disk. An update reads {read} and writes {written}.",
        f"At this disk's {rates} that takes {disk['seconds']:,.1f} s: no update is faster.",
        f"The run's {_count(disk['updates'], 'update')} and its saves write {run} in all.",
    ]
