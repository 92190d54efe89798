"""Which options would make a run fit, and how long its rows may be."""

import math
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from sharded_lm.planning.flags import as_flags
from sharded_lm.planning.planner import MARGIN, Planner
from sharded_lm.planning.set_up import Choice
from sharded_lm.rows.sizes import PAD

Advice = tuple[Planner, Choice]

_MOST_RANKS = 1024
_ADVISED = ("master_dtype", "lean_state", "offload", "row_shares")
# The longest row is found to within this factor.
_CLOSE = 1.05
# Where memory grows with a row's square, a line says little of rows that are much longer.
_FURTHEST = 8
# The search ends once its graphs have had so many nodes, which takes a second or two.
_MOST_NODES = 5000 if mx.default_device().type == mx.gpu else 100_000


def advise(planner: Planner, add_machines: bool = True) -> Advice | None:
    """The options nearest to the planner's under which a set-up fits."""
    if choice := planner.choose():
        return planner, choice
    args = planner.args
    changes: list[dict[str, Any]] = []
    if not args.lean_state and args.master_dtype != "model":
        # Lean state comes first, because it loses less than having no masters does.
        changes += [{"lean_state": True}, {"master_dtype": "model"}]
    if "offload" in planner.free:
        # The disk comes last, because each update then wears it.
        changes.append({"offload": "all"})
    for change in changes:
        changed = planner.changed(**change)
        if choice := changed.choose():
            return changed, choice
    return _more_ranks(planner.changed(shares=None, row_shares=None)) if add_machines else None


def rounds_more(args: SimpleNamespace, other: SimpleNamespace) -> bool:
    """Whether `args` hold the training state in fewer bits than the `other` do."""
    drops_masters = args.master_dtype == "model" and other.master_dtype != "model"
    return drops_masters or (args.lean_state and not other.lean_state)


def flags_for(args: SimpleNamespace, advised: SimpleNamespace) -> list[str]:
    """What the user must add to `args`."""
    values = {name: getattr(advised, name) for name in _ADVISED}
    changed = {name: v for name, v in values.items() if v != getattr(args, name) and v is not None}
    return as_flags(changed)


def longest_row(planner: Planner) -> int:
    """Tokens that fit with the leanest set-up, up to the model's limit: about the most, or 0."""
    most = planner.traces.outline.most_tokens()
    loads: dict[int, float] = {}
    # The longest row known to fit, and the shortest known not to.
    fits, fails = 0, most + 1
    tokens = min(most, planner.longest)
    enough = planner.traces.nodes + _MOST_NODES
    while fits < tokens < fails:
        loads[tokens] = _load(planner.for_rows_of(tokens))
        if loads[tokens] <= 1:
            fits = tokens
        else:
            fails = tokens
        if fits and planner.traces.nodes > enough:
            fits = min(_surely_fits(planner.for_rows_of(fits), loads[fits]), fails - 1)
            break
        guess = _crossing(loads)
        if min(guess, fails) <= fits * _CLOSE:
            break
        # A little short of it, so that the next row is likely to fit and end the search.
        guess = min(guess / math.sqrt(_CLOSE), _FURTHEST * tokens, fits + 0.9 * (fails - fits))
        tokens = most if guess >= 0.9 * most and fails > most else max(PAD, int(guess) // PAD * PAD)
    # With unequal shares the load is only a lower bound, so step down until a set-up does fit.
    while fits and planner.may_share and not planner.for_rows_of(fits).can_fit():
        fits = int(fits / _CLOSE**2) // PAD * PAD
    return fits


def _surely_fits(planner: Planner, load: float) -> int:
    """As if all but the state grew with the row: on a GPU in step, and on a CPU as its square."""
    state = MARGIN * planner.costs(planner.leanest()).held.resting / min(planner.budgets)
    room = (1 - state) / (load - state) if state < load else 1
    growth = room if mx.default_device().type == mx.gpu else math.sqrt(room)
    return max(planner.longest, int(planner.longest * growth) // PAD * PAD)


def _crossing(loads: dict[int, float]) -> float:
    """Where the line through the two loads that are nearest to 1 reaches it."""
    (near, load), *others = sorted(loads.items(), key=lambda item: abs(math.log(item[1])))
    if not others:
        return near * (max(2.0, 1 / load) if load <= 1 else min(0.5, 1 / load))
    far, far_load = others[0]
    slope = (far_load - load) / (far - near)
    if slope <= 0:
        return math.inf if load <= 1 else 0
    return near + (1 - load) / slope


def _load(planner: Planner) -> float:
    """The share of its budget that the fullest rank needs at stage 3."""
    leanest = planner.leanest()
    peaks, budgets = planner.peaks(leanest), planner.budgets
    if not planner.may_share:
        return MARGIN * max(peak / budget for peak, budget in zip(peaks, budgets))
    # Shares move shards from rank to rank. The rest of a peak must fit where it is.
    rests = [peak - planner.costs(leanest, rank).shards for rank, peak in enumerate(peaks)]
    return MARGIN * max(sum(peaks) / sum(budgets), *(r / b for r, b in zip(rests, budgets)))


def _more_ranks(planner: Planner) -> Advice | None:
    ranks = planner.args.ranks
    room = min(planner.budgets) / MARGIN
    while ranks <= _MOST_RANKS:
        more = planner.changed(ranks=ranks)
        if choice := more.choose():
            return more, choice
        # The shards fall as 1/ranks, and the rest of the peak stays.
        shards = more.costs(more.leanest()).shards
        if (rest := more.peak(more.leanest()).total - shards) >= room:
            break
        ranks = max(ranks + 1, math.ceil(shards * ranks / (room - rest)))
    return None
