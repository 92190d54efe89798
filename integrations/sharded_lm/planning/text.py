"""The planner's answer, as text: the advice first, and then the details."""

import textwrap
from typing import Any

from sharded_lm.inputs.errors import printable
from sharded_lm.planning.flags import as_flags
from sharded_lm.planning.pace import LINKS
from sharded_lm.planning.planner import MARGIN
from sharded_optim.integration import size_text

_HELD = ("weights", "masters", "optimizer_state", "gradients", "gathered")
_PARTS = (*_HELD, "activations", "logits", "attention", "peak")
_BAR, _WIDTH = 40, 100
_BOUNDS = {"compute": "compute", "link": "the link", "disk": "the disk", "host": "the host"}


def as_text(result: dict[str, Any]) -> str:
    budgets = result["memory_by_rank"]
    sizes = " and ".join(map(size_text, budgets[:1] if len(set(budgets)) == 1 else budgets))
    head = (
        f"{printable(result['model'])} on {_count(result['ranks'], 'machine')} of {sizes}, with a "
        f"micro-batch of {result['micro_batch']} x {result['tokens']} tokens"
    )
    notes = [f"note: {printable(note)}" for note in result["notes"]]
    parts = [[head, *notes], _advice(result), _alternatives(result), _bars(result), _table(result)]
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def duration(seconds: float) -> str:
    for unit, length, least in (("days", 86400, 2), ("hours", 3600, 1.5), ("minutes", 60, 2)):
        if seconds >= least * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def _machine(result: dict[str, Any], number: int) -> str:
    budgets, tflops = result["memory_by_rank"], result["speeds"]["tflops"]
    if len(set(zip(budgets, tflops))) == 1:
        return "one machine"
    speed = f", {tflops[number]:.3g} TFLOP/s" if budgets.count(budgets[number]) > 1 else ""
    return f"the {size_text(budgets[number])}{speed} machine"


def _machines(result: dict[str, Any], numbers: list[int]) -> str:
    if len(numbers) == 1:
        return f"{_machine(result, numbers[0])} alone" if result["ranks"] > 1 else "one machine"
    larger = "the larger " if len(numbers) < result["ranks"] else ""
    return f"{larger}{len(numbers)} machines"


def _advised_flags(advice: dict[str, Any]) -> list[str]:
    """A line for all machines, or one for each if their budgets differ."""
    options = {"zero_stage": advice["zero_stage"], "batch_size": advice["batch_size"]}
    if advice["grad_accumulation_steps"] > 1:
        options["grad_accumulation_steps"] = advice["grad_accumulation_steps"]
    if advice["master_dtype"] == "model":
        options["master_dtype"] = "model"
    for name in ("grad_checkpoint", "lean_state", "tile_tokens"):
        if advice[name]:
            options[name] = advice[name]
    if advice["offload"] != "none":
        options["offload"] = advice["offload"]
    for name in ("shares", "row_shares"):
        if advice[name]:
            options[name] = ",".join(f"{share:g}" for share in advice[name])
        elif name in advice["unset"]:
            options[name] = "none"
    # A run with a named stage has a plan only if it has a budget.
    sizes = [f"{budget / 1e9:g}GB" for budget in advice["memory_by_rank"]]
    lines = [" ".join(as_flags(options | {"memory_budget": size})) for size in sizes]
    if len(set(sizes)) == 1:
        return lines[:1]
    return [f"{line}  # on the {size} machine" for line, size in zip(lines, sizes)]


def _advice(result: dict[str, Any]) -> list[str]:
    if (advice := result["advice"]) is None:
        least = result["least"]
        nothing = textwrap.fill(
            "Nothing fits, on any number of machines. The leanest set-up takes "
            f"{size_text(least['peak_bytes'])}, and needs {MARGIN - 1:.0%} to spare. "
            f"{_most(least['most'])}",
            _WIDTH,
        )
        return [nothing, _longest(result)] if result["longest_row"] else [nothing]
    lines = []
    if (more := advice["ranks"] - result["ranks"]) > 0:
        lines.append(f"Nothing fits on {_count(result['ranks'], 'machine')}: add {more}.")
    lines.append(
        f"The fastest settings that fit, with {MARGIN - 1:.0%} to spare, are on "
        f"{_machines(result, advice['machines'])}:"
    )
    lines += [*(f"  {line}" for line in _advised_flags(advice)), ""]
    peaks = dict.fromkeys(
        f"{size_text(peak)} of {size_text(budget)}"
        for peak, budget in zip(advice["peak_by_rank"], advice["memory_by_rank"])
    )
    kept = f", with {_count(advice['kept_units'], 'unit')} kept" if advice["kept_units"] else ""
    rows = {"memory": f"The peak is {' and '.join(peaks)}{kept}."}
    if advice["micro_batch"]:
        rows["memory"] += f" A pass takes {_count(advice['micro_batch'], 'row')} of the longest."
    rows["memory"] += f" {_most(advice['most']['memory'])}"
    rows["time"] = (
        f"{duration(advice['seconds_per_update'])} an update, and "
        f"{duration(advice['seconds_in_all'])} for {_count(advice['updates'], 'update')}."
    )
    rows["bound by"] = f"{_bound(result, advice)} To change that: {advice['most']['time']['key']}."
    rows["writes"] = f"{_writes(advice, result['disk'])} {_most(advice['most']['writes'])}"
    if effects := _effects(advice):
        rows["result"] = f"The weights will differ slightly, because this {effects}."
    if advice["ranks"] > 1 and len(set(advice["memory_by_rank"])) > 1:
        order = ", and its share first" if advice["shares"] and advice["rank_0"] else ""
        rows["rank 0"] = (
            f"It plans and saves, so let it be {_machine(result, advice['rank_0'])}: put that "
            f"first in the hostfile{order}."
        )
    rows["rows"] = _longest(result)
    if advice["stock_peak_bytes"] * MARGIN <= min(advice["memory_by_rank"]):
        rows["stock"] = f"mlx_lm.lora would fit too, in {size_text(advice['stock_peak_bytes'])}."
    if warning := advice["warning"]:
        rows["warning"] = f"{warning[0].upper()}{warning[1:]}."
    for name, text in rows.items():
        indents = {"initial_indent": f"  {name:<10}", "subsequent_indent": " " * 12}
        lines += textwrap.TextWrapper(_WIDTH, **indents).wrap(text)  # type: ignore[arg-type]
    return lines


def _most(cause: dict[str, Any]) -> str:
    size = size_text(cause["bytes"])
    return f"Most is for {cause['part']} ({size}). To change that: {cause['key']}."


def _effects(way: dict[str, Any]) -> str:
    """How it changes the result. Empty if it does not."""
    return "rounds the training state" if way["rounds"] else ""


def _bound(result: dict[str, Any], advice: dict[str, Any]) -> str:
    seconds, speeds = advice["seconds"], result["speeds"]
    rates = (speeds["tflops"][min(m, len(speeds["tflops"]) - 1)] for m in advice["machines"])
    tflops = " and ".join(dict.fromkeys(f"{rate:.3g}" for rate in rates))
    how = "this machine's speed" if speeds["measured"] else f"{tflops} TFLOP/s"
    parts = [f"computes for {duration(seconds['compute'])} at {how}"]
    if advice["ranks"] > 1:
        parts.append(f"sends {size_text(advice['bytes_sent'])} in {duration(seconds['link'])}")
    if result["disk"]:
        rate = size_text(result["disk"]["read_rate"])
        parts.append(f"uses the disk for {duration(seconds['disk'])} at {rate}/s")
    return f"{_BOUNDS[advice['bound_by']].capitalize()}. An update {', and '.join(parts)}."


def _writes(advice: dict[str, Any], disk: dict[str, Any] | None) -> str:
    text = f"{size_text(advice['written_bytes'])} in all, saves included."
    if disk:
        space, read, written = (size_text(disk[f"{n}_bytes"]) for n in ("space", "read", "written"))
        text += f" An update reads {read}"
        text += f" and writes {written}" if disk["written_bytes"] else ""
        text += f", in {space} of scratch files." if disk["space_bytes"] else "."
    return text


def _longest(result: dict[str, Any]) -> str:
    text = f"Rows of {result['longest_row']:,} tokens fit, if taken one at a time"
    if (share := result["rows_that_fit"]) is None:
        return f"{text}."
    part = "all" if share == 1 else f"about {min(share, 0.99):.0%}"
    return f"{text}. That covers {part} of your rows."


def _alternatives(result: dict[str, Any]) -> list[str]:
    rows = []
    for way in result["alternatives"]:
        cable = ["over Thunderbolt"] if way["name"] == "thunderbolt" else []
        flags = ["with", *way["flags"]] if way["flags"] else []
        name = " ".join([_machines(result, way["machines"]), *cable, *flags])
        if way["seconds_per_update"] is None:
            rows.append((name, "does not fit"))
            continue
        cost = f"{duration(way['seconds_per_update'])} an update"
        cost += f", writing {size_text(way['written_bytes'])}" if way["written_bytes"] else ""
        rows.append((name, f"{cost}; it {effects}" if (effects := _effects(way)) else cost))
    return ["Other ways:", *(f"  {name}: {cost}" for name, cost in rows)] if rows else []


def _bars(result: dict[str, Any]) -> list[str]:
    """█ is used, ░ is free, and ▓ is more than the machine has."""
    if (advice := result["advice"]) is None:
        return []
    stock = advice["stock_peak_bytes"]
    bytes_per_cell = max(stock, *advice["memory_by_rank"]) / _BAR
    ranks = list(zip(advice["peak_by_rank"], advice["memory_by_rank"]))
    if len(set(ranks)) == 1:
        shown = {"each rank" if len(ranks) > 1 else "advised": ranks[0]}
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


def _table(result: dict[str, Any]) -> list[str]:
    stages = result["stages"].values()
    alike = len(set(result["memory_by_rank"])) == 1
    rows = {"on each rank" if alike else "on the fullest": [f"stage {s}" for s in result["stages"]]}
    for part in _PARTS:
        label = "gathered units" if part == "gathered" else part.replace("_", " ")
        rows[label] = [size_text(stage[f"{part}_bytes"]) for stage in stages]
    if result["ranks"] > 1:
        rows["sent per update"] = [size_text(stage["bytes_sent"]) for stage in stages]
        for link in LINKS:
            rows[f"  {link}"] = [f"{stage['seconds'][link]:,.2f} s" for stage in stages]
    table = [
        f"{name:<18}" + "".join(f"{cell:>12}" for cell in cells) for name, cells in rows.items()
    ]
    return [
        "For comparison, each stage with none of the savings above. Stage 0 is stock mlx-lm.",
        *table,
    ]
