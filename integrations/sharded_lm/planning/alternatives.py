"""Other ways to run the same job, and what each would gain."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace

from sharded_lm.compat.reuse import varied
from sharded_lm.planning.advice import advise, rounds_more
from sharded_lm.planning.pace import NAMED_LINKS
from sharded_lm.planning.planner import Choice, Planner

# Fewer machines are advised only if they take at most this share of the time, since a plan may be
# off. They must save more if they would change the result.
_FASTER, _MUCH_FASTER = 0.9, 0.75


@dataclass(frozen=True)
class Way:
    """`machines` are numbered as they were given. With no `choice`, nothing fits on them."""

    name: str
    machines: list[int]
    planner: Planner
    args: SimpleNamespace
    choice: Choice | None

    @property
    def seconds(self) -> float:
        return self.choice.seconds if self.choice else float("inf")


def ways(planner: Planner, args: SimpleNamespace) -> tuple[Way, list[Way]]:
    """The way that is advised, and the others that are worth telling."""
    settings, choice = advise(planner, args) or (args, None)
    best = on_all = Way("all machines", list(range(settings.ranks)), planner, settings, choice)
    fewer = [_on(machines, planner, args) for machines in _subsets(planner, args)]
    for way in sorted(fewer, key=lambda way: way.seconds)[:1]:
        share = _MUCH_FASTER if rounds_more(way.args, on_all.args) else _FASTER
        if way.seconds < share * on_all.seconds or (way.choice and settings.ranks > args.ranks):
            best = way
    others = [way for way in (on_all, *fewer) if way is not best]
    for base in {id(way): way for way in (best, on_all) if way.choice}.values():
        others += (way for way in _changes(base) if way.seconds < _FASTER * base.seconds)
    return best, others


def _subsets(planner: Planner, args: SimpleNamespace) -> list[list[int]]:
    """The largest machine, the fastest, and the larger half."""
    if args.ranks == 1:
        return []
    budgets, speeds = planner.budgets(args), [own.tflops for own in planner.speeds(args)]
    by_memory = sorted(range(args.ranks), key=lambda m: (-budgets[m], -speeds[m]))
    fastest = max(by_memory, key=speeds.__getitem__)
    subsets = [[machine] for machine in dict.fromkeys([by_memory[0], fastest])]
    half = args.ranks // 2
    if half > 1:
        subsets.append(sorted(by_memory[:half]))
    return subsets


def _on(machines: list[int], planner: Planner, args: SimpleNamespace) -> Way:
    own = planner.on(machines, args)
    fewer = varied(args, ranks=len(machines), shares=None, row_shares=None)
    settings, choice = advise(own, fewer, add_machines=False) or (fewer, None)
    return Way("fewer machines", machines, own, settings, choice)


def _changes(base: Way) -> Iterator[Way]:
    """One change each."""
    planner, args = base.planner, base.args

    def way(name: str, planner: Planner, args: SimpleNamespace) -> Way:
        return Way(name, base.machines, planner, args, planner.choose(args, planner.stages(args)))

    assert base.choice is not None
    held = planner.costs(base.choice.set_in(args), base.choice.stage)
    state = held.held.masters + held.held.optimizer_state + held.disk.space
    if not args.lean_state and args.master_dtype != "model" and state > base.choice.peak_bytes / 10:
        yield way("lean state", planner, varied(args, lean_state=True))
    if args.ranks == 1:
        return
    if not args.row_shares:
        speeds = [own.tflops for own in planner.speeds(args)]
        by_speed = varied(args, row_shares=[float(f"{speed:.2g}") for speed in speeds])
        if len(set(planner.sizes(by_speed).rows)) > 1:
            yield way("row shares", planner, by_speed)
    if planner.link_rate < NAMED_LINKS["thunderbolt"]:
        cabled = copy.copy(planner)
        cabled.link_rate = NAMED_LINKS["thunderbolt"]
        yield way("thunderbolt", cabled, args)
