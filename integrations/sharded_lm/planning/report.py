"""The planner's answer, as JSON."""

from dataclasses import asdict, replace
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from sharded_lm.planning import pace
from sharded_lm.planning.advice import flags_for, longest_row, rounds_more
from sharded_lm.planning.alternatives import Way, ways
from sharded_lm.planning.planner import Choice, Planner
from sharded_lm.planning.whole_run import wear_warning, whole_run
from sharded_optim.integration import Speeds, machine_memory

_ADVISED: tuple[str, ...] = ("ranks", "batch_size", "grad_accumulation_steps")
_ADVISED += ("master_dtype", "lean_state", "row_shares")
_CHOSEN: tuple[str, ...] = ("offload", "shares", "peak_bytes", "bytes_sent", "kept_units")
_CHOSEN += ("tile_tokens", "fold", "micro_batch", "grad_checkpoint")
# From here on, attention's scores are a large part of a plan that is made on a CPU.
_LONG_ROW = 4096


def report(args: SimpleNamespace) -> dict[str, Any]:
    notes = []
    if args.ranks_assumed:
        notes.append("this is for two machines; for one, add --ranks 1")
    budget = args.memory or args.memory_budget or machine_memory()
    link = args.link or pace.GIGABIT
    planner = Planner(args, budget, args.free, link, _speeds(args, notes))
    rows, tokens = planner.shape(args)
    notes += _notes(planner, args, tokens)

    budgets = planner.budgets(args)
    result = {"model": args.model, "ranks": args.ranks, "memory_bytes": min(budgets)}
    result |= {"micro_batch": rows, "tokens": tokens, "notes": notes, "memory_by_rank": budgets}
    result["speeds"] = {
        "tflops": [own.tflops for own in planner.speeds(args)],
        "link": link if args.ranks > 1 else None,
        "measured": not args.tflops,
    }
    stages = [0, 2, 3] if args.compute_dtype or args.offload != "none" else [0, 1, 2, 3]
    result["stages"] = {str(stage): _stage(planner, args, stage) for stage in stages}
    best, others = ways(planner, args)
    result["advice"] = best.choice and _advice(args, best, best.choice)
    result["alternatives"] = [_alternative(args, way) for way in others]
    result["longest_row"] = longest = longest_row(best.planner, best.args)
    result["rows_that_fit"] = planner.rows.share_within(longest)
    result["disk"] = best.choice and _disk(best, best.choice)
    notes += planner.remarks
    return result


def _speeds(args: SimpleNamespace, notes: list[str]) -> list[Speeds]:
    if args.tflops:
        speeds = list(map(Speeds.of_a_mac, args.tflops))
    elif own := pace.measured(args.offload_dir, with_disk=not args.disk):
        speeds = [own]
    else:
        notes.append("this machine's speed could not be measured, so an M1 Max's is assumed")
        speeds = [pace.USUAL_MAC]
    return [replace(own, read=args.disk, write=args.disk) if args.disk else own for own in speeds]


def _notes(planner: Planner, args: SimpleNamespace, tokens: int) -> list[str]:
    notes = []
    if not planner.outline.headers:
        notes.append(
            "not all weights files are there, and a config cannot say whether they are as "
            "mlx_lm.convert would write them, which this plan assumes"
        )
    if planner.rows.longest is None:
        notes.append("no data was named, so every row is taken to have max_seq_length tokens")
    if mx.default_device() == mx.cpu and (tokens >= _LONG_ROW or args.tflops):
        notes.append(
            "a CPU holds all of attention's scores and Metal does not, so a Mac needs less"
        )
    if args.epochs and not planner.rows.training:
        notes.append(f"epochs need data to count, so the totals are for {args.iters:,} iters")
    if args.ranks > 1 and not args.link:
        notes.append("the link is taken to be 1 Gbit Ethernet; name yours with --link")
    return notes


def _stage(planner: Planner, args: SimpleNamespace, stage: int) -> dict[str, Any]:
    """On the rank with the least to spare."""
    spares = planner.spares(args, planner.peaks(args, stage))
    rank = spares.index(min(spares))
    costs = planner.costs(args, stage, rank)
    sizes = asdict(costs.held) | asdict(planner.peak(args, stage, rank=rank))
    sizes["peak"] = sizes.pop("total")
    return {f"{name}_bytes": size for name, size in sizes.items()} | {
        "fits": spares[rank] >= 0,
        "bytes_sent": costs.bytes_sent,
        "seconds": {link: costs.bytes_sent / rate for link, rate in pace.LINKS.items()},
    }


def _advice(asked: SimpleNamespace, way: Way, choice: Choice) -> dict[str, Any]:
    planner, args = way.planner, way.args
    advice = {"zero_stage": choice.stage} | {name: getattr(args, name) for name in _ADVISED}
    advice |= {name: getattr(choice, name) for name in _CHOSEN}
    run, budgets, times = whole_run(planner, args, choice), choice.budgets, choice.times
    return advice | {
        "flags": flags_for(asked, args),
        "machines": way.machines,
        # It plans the run and gathers each save, so it has the most to hold.
        "rank_0": way.machines[budgets.index(max(budgets))],
        "peak_by_rank": choice.peaks,
        "memory_by_rank": budgets,
        "stock_peak_bytes": max(planner.peaks(args, 0)),
        "rounds": rounds_more(args, asked),
        "unset": [
            n for n in ("shares", "row_shares") if getattr(asked, n) and not getattr(args, n)
        ],
        "updates": run.updates,
        "seconds_per_update": choice.seconds,
        "seconds_in_all": run.seconds,
        "seconds": {name: getattr(times, name) for name in ("compute", "link", "disk", "host")},
        "bound_by": times.bound_by,
        "written_bytes": run.written,
        "warning": wear_warning(run.written) or None,
    }


def _alternative(asked: SimpleNamespace, way: Way) -> dict[str, Any]:
    flags = flags_for(asked, way.args)
    return {
        "name": way.name,
        "machines": way.machines,
        "flags": flags,
        "seconds_per_update": way.choice and way.choice.seconds,
        "written_bytes": way.choice and way.choice.bytes_written,
        "rounds": rounds_more(way.args, asked),
    }


def _disk(way: Way, choice: Choice) -> dict[str, Any] | None:
    if choice.offload == "none":
        return None
    run, speeds = whole_run(way.planner, way.args, choice), way.planner.speeds(way.args)[0]
    return {
        "space_bytes": run.space,
        "read_bytes": choice.bytes_read,
        "written_bytes": choice.bytes_written,
        "updates": run.updates,
        "run_written_bytes": run.written,
        "read_rate": speeds.read,
        "write_rate": speeds.write,
        "seconds": choice.bytes_read / speeds.read + choice.bytes_written / speeds.write,
    }
