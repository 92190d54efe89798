"""Other ways to run the same job, and what each would gain."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace

from sharded_lm.planning.advice import advise, rounds_more
from sharded_lm.planning.pace import NAMED_LINKS
from sharded_lm.planning.planner import Planner
from sharded_lm.planning.set_up import Choice

# A way that needs a cable, or rounds the state, is told of only if it takes at most this share of
# the time. Fewer machines that need such rounding are advised only if they save more.
_FASTER, _MUCH_FASTER = 0.9, 0.75


@dataclass(frozen=True)
class Way:
    """`machines` are numbered as they were given. With no `choice`, nothing fits on them."""

    name: str
    machines: list[int]
    planner: Planner
    choice: Choice | None

    @property
    def seconds(self) -> float:
        return self.choice.seconds if self.choice else float("inf")


def ways(planner: Planner) -> tuple[Way, list[Way]]:
    """The way that is advised, and the others that are worth telling."""
    advised, choice = advise(planner) or (planner, None)
    best = on_all = Way("all machines", list(range(advised.args.ranks)), advised, choice)
    fewer = [_on(machines, planner) for machines in _subsets(planner)]
    for way in sorted(fewer, key=lambda way: way.seconds)[:1]:
        share = _MUCH_FASTER if rounds_more(way.planner.args, advised.args) else 1
        needs_more = advised.args.ranks > planner.args.ranks
        if way.seconds < share * on_all.seconds or (way.choice and needs_more):
            best = way
    others = [way for way in (on_all, *fewer) if way is not best]
    for base in {id(way): way for way in (best, on_all) if way.choice}.values():
        others += (way for way in _changes(base) if way.seconds < _FASTER * base.seconds)
    return best, others


def _subsets(planner: Planner) -> list[list[int]]:
    """The largest machine, the fastest, and the larger half."""
    ranks = planner.args.ranks
    if ranks == 1:
        return []
    budgets, speeds = planner.budgets, [own.tflops for own in planner.speeds]
    by_memory = sorted(range(ranks), key=lambda m: (-budgets[m], -speeds[m]))
    fastest = max(by_memory, key=speeds.__getitem__)
    subsets = [[machine] for machine in dict.fromkeys([by_memory[0], fastest])]
    if ranks // 2 > 1:
        subsets.append(sorted(by_memory[: ranks // 2]))
    return subsets


def _on(machines: list[int], planner: Planner) -> Way:
    own = planner.on(machines)
    return Way("fewer machines", machines, *advise(own, add_machines=False) or (own, None))


def _could_spare_waits(choice: Choice, freed: int) -> bool:
    """Whether enough of them could go, if so many bytes were free for weights that move now."""
    waiting = choice.waiting
    # A unit that is kept is spared two moves. With more passes, larger ones may spare more.
    if choice.passes == 1 and choice.set_up.offload == "frozen" and not choice.bytes_sent:
        waiting *= min(1, 2 * freed / max(1, choice.bytes_read))
    return waiting > 1 - _FASTER


def _changes(base: Way) -> Iterator[Way]:
    """One change each, where there is much that it could spare."""
    assert base.choice is not None
    planner, args, choice = base.planner, base.planner.args, base.choice
    held = planner.costs(choice.set_up)
    state = held.held.masters + held.held.optimizer_state + held.disk.space
    may_round = not args.lean_state and args.master_dtype != "model"
    is_large = state > choice.peak_bytes / 10
    if may_round and is_large and (choice.set_up.tile_tokens or _could_spare_waits(choice, state)):
        lean, set_up = planner.changed(lean_state=True), choice.set_up
        if set_up.offload == "all":  # Only what is moved would change.
            written = lean.costs(set_up).disk.written
            times = lean.times(set_up, kept_load=choice.kept_load)
            yield Way(
                "lean state",
                base.machines,
                lean,
                replace(choice, times=times, bytes_written=written),
            )
        else:
            yield Way("lean state", base.machines, lean, lean.choose())
    waits = choice.waiting > 1 - _FASTER
    if args.ranks > 1 and waits and planner.link_rate < NAMED_LINKS["thunderbolt"]:
        cabled = copy.copy(planner)
        cabled.link_rate = NAMED_LINKS["thunderbolt"]
        yield Way("thunderbolt", base.machines, cabled, cabled.choose())
