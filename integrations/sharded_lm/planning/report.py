"""The planner's answer, as JSON."""

import math
from dataclasses import asdict
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from sharded_lm.compat.reuse import varied
from sharded_lm.inputs.data import iters_for
from sharded_lm.planning.advice import advise, longest_row
from sharded_lm.planning.planner import Choice, Planner
from sharded_optim.integration import machine_memory, measure_disk

# Bytes a second, at the link's nominal rate. Thunderbolt's is that of versions 3 and 4.
LINKS = {"1 Gbit Ethernet": 1e9 / 8, "10 Gbit Ethernet": 10e9 / 8, "Thunderbolt": 40e9 / 8}
_ADVISED: tuple[str, ...] = ("ranks", "grad_checkpoint", "batch_size", "grad_accumulation_steps")
_ADVISED += ("master_dtype", "lean_state")
# From here on, attention's scores are a large part of a plan that is made on a CPU.
_LONG_ROW = 4096


def report(args: SimpleNamespace) -> dict[str, Any]:
    notes = []
    if args.batch_size % args.ranks and not args.row_shares:
        asked = args.batch_size
        args.batch_size = math.ceil(asked / args.ranks) * args.ranks
        notes.append(f"{args.ranks} ranks cannot split batch_size {asked}, so it is raised")
    planner = Planner(args, args.memory or args.memory_budget or machine_memory(), args.free)
    if not planner.outline.headers:
        notes.append("not all weights files are there, so the model is taken from its config")
    if planner.longest_row is None:
        notes.append("no data was named, so every row is taken to have max_seq_length tokens")
    stages = [0, 2, 3] if args.compute_dtype or args.offload != "none" else [0, 1, 2, 3]
    rows, tokens = planner.batch(args)[0].shape
    if tokens >= _LONG_ROW and mx.default_device() == mx.cpu:
        notes.append(
            "a CPU holds all of attention's scores and Metal does not, so a Mac needs less"
        )
    budgets = planner.budgets(args)
    result = {"model": args.model, "ranks": args.ranks, "memory_bytes": min(budgets)}
    result |= {"micro_batch": rows, "tokens": tokens, "notes": notes, "memory_by_rank": budgets}
    result["stages"] = {str(stage): _stage(planner, args, stage) for stage in stages}
    settings, choice = advise(planner, args) or (args, None)
    result["advice"] = choice and _advice(planner, args, settings, choice)
    result["longest_row"] = longest_row(planner, settings)
    chosen = varied(settings, offload=choice.offload, shares=choice.shares) if choice else args
    result["disk"] = _disk(planner, chosen, args, choice) if chosen.offload != "none" else None
    return result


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
        "seconds": {link: costs.bytes_sent / rate for link, rate in LINKS.items()},
    }


def _advice(
    planner: Planner, args: SimpleNamespace, settings: SimpleNamespace, choice: Choice
) -> dict[str, Any]:
    advice = {"zero_stage": choice.stage} | {name: getattr(settings, name) for name in _ADVISED}
    for name in ("offload", "shares", "peak_bytes", "bytes_sent", "kept_units"):
        advice[name] = getattr(choice, name)
    return advice | {
        "peak_by_rank": choice.peaks,
        "memory_by_rank": planner.budgets(settings),
        "stock_peak_bytes": max(planner.peaks(settings, 0)),
        "iters_factor": max(1, args.batch_size // settings.batch_size),
    }


def _disk(
    planner: Planner, args: SimpleNamespace, asked: SimpleNamespace, choice: Choice | None
) -> dict[str, Any]:
    """On the rank that stores most, and with the saves, which rank 0 writes."""
    stage = choice.stage if choice else 3
    estimate = planner.estimate(args, 3)
    use = max(
        (planner.costs(args, stage, r).disk for r in range(args.ranks)), key=lambda u: u.space
    )
    # A weight that the loader has stacked or cast is in no file, and is copied once.
    in_files = {(str(array.dtype), array.nbytes) for array in planner.outline.tensors().values()}
    copies = sum(
        p.nbytes for p in estimate.weights_on_disk() if (str(p.dtype), p.nbytes) not in in_files
    )
    iters = iters_for(asked, planner.train_rows) if asked.epochs else max(0, asked.iters)
    updates = iters // asked.grad_accumulation_steps
    saves = math.ceil(iters / asked.save_every)
    weights, checkpoint = estimate.saved_bytes()
    # Each save writes the main weights file and a numbered one.
    each_save = 2 * weights
    if args.keep_checkpoints:
        each_save += checkpoint
    read = choice.bytes_read if choice else use.read
    speed = measure_disk(args.offload_dir)
    return {
        "space_bytes": use.space + copies,
        "read_bytes": read,
        "written_bytes": use.written,
        "updates": updates,
        "run_written_bytes": use.space + copies + updates * use.written + saves * each_save,
        "read_rate": speed.read,
        "write_rate": speed.write,
        "seconds": read / speed.read + use.written / speed.write,
    }
