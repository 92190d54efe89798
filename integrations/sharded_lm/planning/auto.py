"""Choosing the set-up of a run that is about to start, and refusing one that cannot fit.

Rank 0 plans in a child process, because planning rehearses, and so takes over `mx.distributed`.
"""

import contextlib
import gc
import json
import math
import os
import subprocess
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass
from subprocess import PIPE
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from sharded_lm.inputs.errors import InputError
from sharded_lm.planning import causes, pace
from sharded_lm.planning.advice import advise, flags_for
from sharded_lm.planning.flags import as_flags
from sharded_lm.planning.machine import Machine, budgets_of, unused_of
from sharded_lm.planning.planner import MARGIN, Planner
from sharded_lm.planning.set_up import Choice
from sharded_lm.planning.text import duration
from sharded_optim.integration import Cluster, Speeds, can_read_graphs, link_rate, size_text

_PLANNING = "planning the memory"
# A plan that no one asked for gets half of this, or of the time that the other ranks will wait.
_LONGEST_WAIT = 600
_SHORT_MESSAGE, _LONG_MESSAGE, _SECONDS_OF_LINK = 2**19, 2**23, 0.2
_WHY = {
    1: "the weights and their gradients fit on every rank",
    2: "the weights fit on every rank, so none is sent twice",
    3: "the whole weights do not fit beside the rest",
}


def left_to_us(given: Collection[str]) -> list[str]:
    """The options that the planner may set, because they are not among those `given`."""
    return [
        name for name in ("zero_stage", "shares", "offload", "tile_tokens") if name not in given
    ]


@dataclass(frozen=True)
class Settled:
    """What the plan decides for this rank."""

    # Keywords of the optimizer, in the place of those that the user gave.
    keywords: dict[str, Any]
    # The labels of the buckets to keep gathered.
    kept: Sequence[str] = ()
    # The bytes that MLX may hold, its cache included.
    limit: int | None = None
    # Whether a model that is only tested must keep to the budget in `keywords`.
    insists: bool = True
    # None if there is no plan.
    choice: Choice | None = None


def settle(
    args: SimpleNamespace,
    free: list[str],
    cluster: Cluster,
    say: Callable[[str, str], None],
    meanwhile: Callable[[], object] = lambda: None,
) -> Settled:
    """All ranks: plan the run, if anything is left to choose or a budget must be kept.

    Rank 0 calls `meanwhile` if it has a plan to wait for.
    """
    machines = [Machine(**facts) for facts in cluster.share(_PLANNING, asdict(Machine.here(args)))]
    has_budget = any(machine.budget for machine in machines)
    automatic = args.zero_stage == "auto"
    if not args.zero_stage or not (automatic or has_budget):
        return Settled({})
    # Whoever names no limit and no stage is never stopped by a plan, which could be wrong.
    asked = has_budget or "zero_stage" not in free
    budgets = budgets_of(machines, asked)
    unused = unused_of(machines)
    if not args.train:
        room = budgets[cluster.rank] if asked else min(budgets[cluster.rank], unused[cluster.rank])
        return Settled({"memory_budget": max(1, room)}, limit=args.memory_budget, insists=asked)
    if not all(cluster.share(_PLANNING, can_read_graphs())):
        room = budgets[cluster.rank] if asked else min(budgets[cluster.rank], unused[cluster.rank])
        return _without_a_plan(args, automatic and "offload" in free, room, say)
    if not automatic:
        free = []
    elif not cluster.comm.backend.send:
        # Unequal shards travel by send and receive.
        free = [name for name in free if name != "shares"]
    say("plan", "timing the machine and planning the run…")
    # Its imports take seconds, which pass while the machine is timed.
    child = _start_child() if cluster.rank == 0 else None
    speeds, rate = _measure(args, free, cluster)
    if all(m.on_cpu and m.identity == machines[0].identity for m in machines):
        speeds = speeds[:1]  # They were timed side by side, on the same cores.
    answer = None
    with cluster.together(_PLANNING):
        if child:
            patience = min(*(machine.timeout for machine in machines), _LONGEST_WAIT) / 2
            answer = _ask_child(
                child,
                [vars(args) | {"ranks": cluster.size}, budgets, unused, free, rate, speeds],
                None if asked else patience,
                meanwhile,
            )
    answer = cluster.share(_PLANNING, answer)[0]
    if "error" in answer:
        if asked:
            raise InputError(answer["error"])
        say("plan", f"{answer['error'].rstrip('.')}. Trying stage 3 all the same")
        return Settled({"stage": 3})
    choice = Choice.from_json(answer)
    for line in _explained(choice, args, choice.budgets):
        say("plan", line)
    set_up = choice.set_up
    keywords = {"stage": set_up.stage, "shares": set_up.shares, "offload": set_up.offload}
    keywords |= {"tile_tokens": set_up.tile_tokens, "memory_budget": None}
    return Settled(keywords, choice.kept, choice.budgets[cluster.rank], choice=choice)


def _without_a_plan(
    args: SimpleNamespace, may_offload: bool, room: int, say: Callable[[str, str], None]
) -> Settled:
    """The optimizer itself then keeps what fits in two thirds of `room`, or refuses."""
    say(
        "plan",
        "the graphs of this MLX release cannot be read, so the peak is not known ahead. A third "
        f"of {size_text(room)} is left for activations",
    )
    keywords: dict[str, Any] = {"memory_budget": room}
    if args.zero_stage == "auto":
        keywords["stage"] = 3
    if may_offload and args.trainable != ["*"]:
        keywords["offload"] = "frozen"
    return Settled(keywords, limit=room)


def _measure(
    args: SimpleNamespace, free: list[str], cluster: Cluster
) -> tuple[list[dict[str, Any]], float]:
    """All ranks: each one's speeds, and the link's bytes a second."""
    with_disk = "offload" in free or args.offload != "none"
    own = pace.measured(args.offload_dir, with_disk, args.memory_budget, pace.is_float16(args))
    speeds = cluster.share(_PLANNING, asdict(own or pace.USUAL_MAC))
    if cluster.size == 1:
        return speeds, math.inf
    rate = link_rate(cluster, _SHORT_MESSAGE)
    # So short a time is mostly the link's delay. The message must not strain a small budget.
    least = min(cluster.share(_PLANNING, args.memory_budget or math.inf))
    longer = int(min(rate * _SECONDS_OF_LINK, _LONG_MESSAGE, least / 16) / cluster.size)
    return speeds, link_rate(cluster, longer) if longer > _SHORT_MESSAGE else rate


def _explained(choice: Choice, args: SimpleNamespace, budgets: list[int]) -> list[str]:
    set_up = choice.set_up
    if args.zero_stage == "auto" and args.offload == "none":
        why = _WHY[set_up.stage]
        if len(budgets) == 1 and set_up.stage < 3:
            why = "everything stays in memory"
        lines = [f"stage {set_up.stage} is the fastest that fits: {why}"]
    else:
        lines = [f"stage {set_up.stage} fits"]
    if set_up.offload != args.offload:
        lines.append(
            f"frozen weights stay on disk, and an update reads {size_text(choice.bytes_read)}"
        )
    if set_up.shares and not args.shares:
        lines.append(
            f"the shares are {':'.join(map(str, set_up.shares))}, as equal ones do not fit"
        )
    if set_up.tile_tokens and not args.tile_tokens:
        lines.append(f"blocks take tiles of {set_up.tile_tokens:,} tokens")
    if set_up.micro_batch:
        rows = "1 row" if set_up.micro_batch == 1 else f"{set_up.micro_batch} rows"
        lines.append(f"a pass takes {rows} of the longest at a time, as more do not fit")
    if set_up.recomputes:
        lines.append("blocks whose activations do not fit are computed again in backward")
    elif args.grad_checkpoint and not set_up.tile_tokens:
        lines.append("all activations fit, so no block is computed again")
    if choice.lower_blocks:
        kept = f"{size_text(choice.lower_bytes)} on the disk"
        lines.append(f"{choice.lower_blocks} frozen blocks run once for each row, with {kept}")
    if len(set(choice.row_shares)) > 1 and not args.row_shares:
        parts = (f"{share / sum(choice.row_shares):.0%}" for share in choice.row_shares)
        lines.append(f"by their speeds, the ranks take {' and '.join(parts)} of the work")
    if set_up.fold > 1:
        lines.append(f"{set_up.fold} micro-batches at a time go through each block together")
    if choice.kept_units:
        lines.append(f"{choice.kept_units} units are kept in the memory that is left")
    peaks = dict.fromkeys(
        f"{size_text(p)} of {size_text(b)}" for p, b in zip(choice.peaks, budgets)
    )
    if len(budgets) == 1:
        lines.append(f"it will peak at {', '.join(peaks)}")
    else:
        sent = size_text(choice.bytes_sent)
        lines.append(f"ranks will peak at {', '.join(peaks)}, and send {sent} per update")
    bound = "compute" if choice.times.bound_by == "compute" else f"the {choice.times.bound_by}"
    return [*lines, f"an update will take about {duration(choice.seconds)}, most of it for {bound}"]


def _start_child() -> "subprocess.Popen[str]":
    """It waits for its question, and ends without one once this process lets go of it."""
    # Without -P the child would import the user's own files, such as a tokenize.py, from here.
    command = [sys.executable, "-P", "-m", __name__]
    return subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, text=True)


def _ask_child(
    child: "subprocess.Popen[str]",
    question: list[Any],
    seconds: float | None,
    meanwhile: Callable[[], object],
) -> Any:
    with child:
        try:
            with contextlib.suppress(BrokenPipeError):  # Its exit status tells why.
                print(json.dumps(question), file=child.stdin, flush=True)
            meanwhile()
            output, errors = child.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            return {"error": f"planning took over {seconds:g} s"}
        finally:
            child.kill()
    if child.returncode:
        cause = (errors.strip() or f"exit status {child.returncode}").splitlines()[-1]
        return {"error": f"cannot plan this run ({cause}); name a stage and unset memory_budget"}
    return json.loads(output.splitlines()[-1])


def _fastest_in_unused_memory(
    planner: Planner, stages: list[int], unused: list[int]
) -> Choice | None:
    """Other programs keep their memory, except for what the run cannot do without."""
    budgets = planner.budgets
    if any(room < budget for room, budget in zip(unused, budgets)):
        planner.budget = list(map(min, budgets, unused))
        if choice := planner.choose(stages):
            return choice
        least = planner.peaks(planner.leanest(stages[-1]))
        wanted = (max(room, math.ceil(peak * MARGIN)) for room, peak in zip(unused, least))
        planner.budget = list(map(min, budgets, wanted))
        if choice := planner.choose(stages):
            return choice
        planner.budget = budgets
    return planner.choose(stages)


def _choose(
    options: dict[str, Any],
    budgets: list[int],
    unused: list[int],
    free: list[str],
    rate: float,
    speeds: list[dict[str, Any]],
) -> Choice:
    args = SimpleNamespace(**options)
    planner = Planner(args, budgets, free, rate, [Speeds(**own) for own in speeds])
    stages = planner.stages() if args.zero_stage == "auto" else [args.zero_stage]
    if "zero_stage" in free and args.ranks > 1 and mx.default_device() == mx.gpu:
        # At stage 1 a GPU waits for a slower rank, as it does under stock, and Metal may kill it.
        stages = [stage for stage in stages if stage > 1]
    if choice := _fastest_in_unused_memory(planner, stages, unused):
        return choice
    peak = max(planner.peaks(planner.leanest(stages[-1])))
    most = causes.of_memory(planner, planner.leanest(stages[-1]))
    fix = f"{size_text(most['bytes'])} is for {most['part']}, so change {most['key']}"
    if advice := advise(planner):
        advised = advice[0].args
        flags = flags_for(args, advised)
        if args.zero_stage != "auto":
            flags += as_flags({"zero_stage": "auto"})
        more = f"on {advised.ranks} machines " if advised.ranks > args.ranks else ""
        fix = f"it would fit {more}with {' '.join(flags) or 'these options'}"
    raise InputError(
        f"this run cannot fit in {' and '.join(map(size_text, sorted(set(budgets))))}: at stage "
        f"{stages[-1]} it would peak at {size_text(peak)} a rank, and needs {MARGIN - 1:.0%} to "
        f"spare; {fix} (sharded_lm.plan tells more)"
    )


if __name__ == "__main__":
    gc.freeze()  # Or the collector would walk all that was imported, after every trace.
    try:
        reply = asdict(_choose(*json.loads(sys.stdin.readline())))
    except (ValueError, OSError) as error:
        reply = {"error": " ".join(str(error).split())}
    print(f"\n{json.dumps(reply)}", flush=True)
    os._exit(0)  # The run is waiting, and need not wait for all this to be freed.
