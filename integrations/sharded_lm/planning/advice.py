"""Which options would make a run fit, and how long its rows may be."""

import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from sharded_lm.compat.reuse import varied
from sharded_lm.planning.planner import MARGIN, Choice, Planner

Advice = tuple[SimpleNamespace, Choice]

_MOST_RANKS = 1024
_PAD = 32
# The longest row is found to within this factor.
_CLOSE = 1.05


def advise(planner: Planner, args: SimpleNamespace) -> Advice | None:
    """The options nearest to `args` under which a set-up fits."""
    if choice := planner.choose(args, planner.stages(args)):
        return args, choice
    # What no option below can shrink: the activations of one row, with checkpointing.
    least = planner.leanest([*_leaner(args)][-1])
    if planner.peak(least, 3).total - planner.costs(least, 3).held.total > 2 * max(
        planner.budgets(args)
    ):
        return None
    # Lean state comes first, because it loses less than having no masters does.
    coarser: list[dict[str, Any]] = [{"lean_state": True}, {"master_dtype": "model"}]
    changes = [{}, *([] if args.lean_state or args.master_dtype == "model" else coarser)]
    # The disk comes last, because each update then wears it.
    for change in changes + [{"offload": "all"}] * ("offload" in planner.free):
        ladder = list(_leaner(varied(args, **change)))
        if planner.choose(ladder[-1], [3]):
            return next((r, c) for r in ladder if (c := planner.choose(r, planner.stages(r))))
    return _more_ranks(planner, varied(args, shares=None, row_shares=None))


def flags_for(args: SimpleNamespace, advised: SimpleNamespace) -> list[str]:
    """What the user must add to `args`."""
    names = ("batch_size", "grad_accumulation_steps", "grad_checkpoint", "master_dtype")
    changed = (
        (f"--{name.replace('_', '-')}", value)
        for name in (*names, "lean_state", "offload")
        if (value := getattr(advised, name)) != getattr(args, name)
    )
    return [flag if value is True else f"{flag} {value}" for flag, value in changed]


def longest_row(planner: Planner, args: SimpleNamespace) -> int:
    """The most tokens that fit with these options, up to the model's own limit. 0 if none do."""
    lean, most = planner.leanest(args), planner.outline.most_tokens()
    loads: dict[int, float] = {}
    fits, fails, tokens = 0, math.inf, min(most, planner.batch(args)[0].shape[1])
    while fits < tokens < fails and fits * _CLOSE < fails:
        loads[tokens] = load = _load(planner, varied(lean, tokens=tokens))
        fits, fails = (tokens, fails) if load <= 1 else (fits, tokens)
        if fails == math.inf:
            guess = tokens * max(2.0, 1 / load)
        elif not fits:
            guess = max(_PAD, tokens * min(0.8, load**-0.6))
        else:
            # Where a power law would cross, but far enough inside to narrow the search.
            share = math.log(loads[fits]) / math.log(loads[fits] / loads[int(fails)])
            guess = fits * (fails / fits) ** max(share, 0.2)
            guess = max(min(guess, fails / _CLOSE + _PAD), fits * _CLOSE, fits + _PAD)
        tokens = min(most, int(guess) // _PAD * _PAD)
    while fits and planner.may_share(args) and not planner.choose(varied(lean, tokens=fits), [3]):
        fits = int(fits / _CLOSE**2) // _PAD * _PAD
    return fits


def _load(planner: Planner, args: SimpleNamespace) -> float:
    """The share of its budget that the fullest rank needs at stage 3."""
    peaks, budgets = planner.peaks(args, 3), planner.budgets(args)
    if not planner.may_share(args):
        return MARGIN * max(peak / budget for peak, budget in zip(peaks, budgets))
    rests = [peak - planner.costs(args, 3, rank).shards for rank, peak in enumerate(peaks)]
    return MARGIN * max(sum(peaks) / sum(budgets), *(r / b for r, b in zip(rests, budgets)))


def _leaner(args: SimpleNamespace) -> Iterator[SimpleNamespace]:
    """`args`, then with checkpointing, then with ever smaller micro-batches for one update."""
    yield args
    micro = 1 if args.row_shares else args.batch_size // args.ranks
    for parts in (parts for parts in range(1, micro + 1) if micro % parts == 0):
        accumulation = args.grad_accumulation_steps * parts
        changes = {"batch_size": args.batch_size // parts, "grad_accumulation_steps": accumulation}
        yield varied(args, grad_checkpoint=True, **changes)


def _more_ranks(planner: Planner, args: SimpleNamespace) -> Advice | None:
    rows = args.batch_size * args.grad_accumulation_steps
    ranks, room = args.ranks, min(planner.budgets(args)) / MARGIN
    while ranks <= _MOST_RANKS:
        lean = varied(args, ranks=ranks, batch_size=ranks, grad_checkpoint=True)
        lean.grad_accumulation_steps = max(1, round(rows / ranks))
        if choice := planner.choose(lean, planner.stages(lean)):
            return lean, choice
        # The shards fall as 1/ranks, and the rest of the peak stays.
        shards = planner.costs(lean, 3).shards
        if (rest := planner.peak(lean, 3).total - shards) >= room:
            break
        ranks = max(ranks + 1, math.ceil(shards * ranks / (room - rest)))
    return None
