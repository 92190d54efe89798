"""The planner's answer, as JSON."""

from dataclasses import asdict, replace
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from sharded_lm.planning import causes, pace
from sharded_lm.planning.advice import flags_for, longest_row, rounds_more
from sharded_lm.planning.alternatives import Way, ways
from sharded_lm.planning.planner import MARGIN, Planner
from sharded_lm.planning.set_up import Choice
from sharded_lm.planning.whole_run import wear_warning, whole_run
from sharded_optim.integration import Speeds, machine_memory

_ADVISED: tuple[str, ...] = ("ranks", "batch_size", "grad_accumulation_steps")
_ADVISED += ("master_dtype", "lean_state", "row_shares")
_OF_THE_SET_UP = ("offload", "tile_tokens", "fold", "micro_batch")
_CHOSEN = ("peak_bytes", "bytes_sent", "kept_units", "lower_blocks")
# From here on, attention's scores are a large part of a plan that is made on a CPU.
_LONG_ROW = 4096


def report(args: SimpleNamespace) -> dict[str, Any]:
    notes = []
    if args.ranks_assumed:
        notes.append("this is for two machines; for one, add --ranks 1")
    budget = args.memory or args.memory_budget or machine_memory()
    link = args.link or pace.GIGABIT
    planner = Planner(args, budget, args.free, link, _speeds(args, notes))
    rows, tokens = planner.layout(planner.given(3)).rows[0], planner.longest
    notes += _notes(planner, args, tokens)

    budgets = planner.budgets
    result = {"model": args.model, "ranks": args.ranks, "memory_bytes": min(budgets)}
    result |= {"micro_batch": rows, "tokens": tokens, "notes": notes, "memory_by_rank": budgets}
    result["speeds"] = {
        "tflops": [own.tflops for own in planner.speeds],
        "link": link if args.ranks > 1 else None,
        "measured": not args.tflops,
    }
    stages = [0, 2, 3] if args.compute_dtype or args.offload != "none" else [0, 1, 2, 3]
    result["stages"] = {str(stage): _stage(planner, stage) for stage in stages}
    best, others = ways(planner)
    result["advice"] = best.choice and _advice(args, best, best.choice)
    if not best.choice:
        leanest = planner.leanest()
        result["least"] = {"peak_bytes": max(planner.peaks(leanest))}
        result["least"]["most"] = causes.of_memory(planner, leanest)
    result["alternatives"] = [_alternative(args, way) for way in others]
    result["longest_row"] = longest = longest_row(best.planner)
    result["rows_that_fit"] = planner.workload.share_within(longest)
    result["disk"] = best.choice and _disk(best, best.choice)
    notes += planner.traces.remarks
    return result


def _speeds(args: SimpleNamespace, notes: list[str]) -> list[Speeds]:
    if args.tflops:
        speeds = list(map(Speeds.of_a_mac, args.tflops))
    elif own := pace.measured(args.offload_dir, not args.disk, float16=pace.is_float16(args)):
        speeds = [own]
    else:
        notes.append("this machine's speed could not be measured, so an M1 Max's is assumed")
        speeds = [pace.USUAL_MAC]
    return [replace(own, read=args.disk, write=args.disk) if args.disk else own for own in speeds]


def _notes(planner: Planner, args: SimpleNamespace, tokens: int) -> list[str]:
    notes = []
    if not planner.traces.outline.headers:
        notes.append(
            "not all weights files are there, and a config cannot say whether they are as "
            "mlx_lm.convert would write them, which this plan assumes"
        )
    if not planner.workload.training:
        notes.append("no data was named, so every row is taken to have max_seq_length tokens")
    if planner.workload.is_guessed:
        notes.append("the model has no tokenizer here, so tokens are estimated at 4 bytes each")
    if mx.default_device() == mx.cpu and (tokens >= _LONG_ROW or args.tflops):
        notes.append(
            "a CPU holds all of attention's scores and Metal does not, so a Mac needs less"
        )
    if args.epochs and not planner.workload.training:
        notes.append(f"epochs need data to count, so the totals are for {args.iters:,} iters")
    if args.ranks > 1 and not args.link:
        notes.append("the link is taken to be 1 Gbit Ethernet; name yours with --link")
    return notes


def _stage(planner: Planner, stage: int) -> dict[str, Any]:
    """On the rank whose state leaves it the least to spare."""
    set_up, ranks = planner.given(stage), range(planner.args.ranks)
    spares = planner.spares([planner.costs(set_up, rank).held.total for rank in ranks])
    rank = spares.index(min(spares))
    costs = planner.costs(set_up, rank)
    sizes = asdict(costs.held) | asdict(planner.peak(set_up, rank))
    sizes["peak"] = sizes.pop("total")
    return {f"{name}_bytes": size for name, size in sizes.items()} | {
        "fits": MARGIN * sizes["peak"] <= planner.budgets[rank],
        "bytes_sent": costs.bytes_sent,
        "seconds": {link: costs.bytes_sent / rate for link, rate in pace.LINKS.items()},
    }


def _advice(asked: SimpleNamespace, way: Way, choice: Choice) -> dict[str, Any]:
    planner, args, set_up = way.planner, way.planner.args, choice.set_up
    advice = {"zero_stage": set_up.stage} | {name: getattr(args, name) for name in _ADVISED}
    advice |= {name: getattr(set_up, name) for name in _OF_THE_SET_UP}
    advice |= {name: getattr(choice, name) for name in _CHOSEN}
    run, budgets, times = whole_run(planner, choice), choice.budgets, choice.times
    return advice | {
        "shares": set_up.shares and list(set_up.shares),
        "grad_checkpoint": set_up.recomputes,
        "most": {
            "memory": causes.of_memory(planner, set_up, choice.kept),
            "time": causes.of_time(choice),
            "writes": causes.of_writes(planner, choice, run),
        },
        "flags": flags_for(asked, args),
        "machines": way.machines,
        # It plans the run and gathers each save, so it has the most to hold.
        "rank_0": way.machines[budgets.index(max(budgets))],
        "peak_by_rank": choice.peaks,
        "memory_by_rank": budgets,
        "stock_peak_bytes": max(planner.peaks(planner.given(0))),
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
    flags = flags_for(asked, way.planner.args)
    return {
        "name": way.name,
        "machines": way.machines,
        "flags": flags,
        "seconds_per_update": way.choice and way.choice.seconds,
        "written_bytes": way.choice and way.choice.bytes_written,
        "rounds": rounds_more(way.planner.args, asked),
    }


def _disk(way: Way, choice: Choice) -> dict[str, Any] | None:
    if choice.set_up.offload == "none":
        return None
    run, speeds = whole_run(way.planner, choice), way.planner.speeds[0]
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
