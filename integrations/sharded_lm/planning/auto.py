"""Choosing the set-up of a run that is about to start, and refusing one that cannot fit.

Rank 0 plans in a child process, because planning rehearses, and so takes over `mx.distributed`.
"""

import json
import math
import subprocess
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from sharded_lm.inputs.errors import InputError
from sharded_lm.planning.advice import advise, flags_for
from sharded_lm.planning.flags import as_flags
from sharded_lm.planning.machine import Machine, budgets_of, unused_of
from sharded_lm.planning.planner import LINK_RATE, MARGIN, Choice, Planner
from sharded_optim.integration import Cluster, link_rate, size_text

_PLANNING = "planning the memory"
# A plan that no one asked for gets half of this, or of the time that the other ranks will wait.
_LONGEST_WAIT = 600
_WHY = {
    1: "the weights and their gradients fit on every rank",
    2: "the weights fit on every rank, so none is sent twice",
    3: "the whole weights do not fit beside the rest",
}


def left_to_us(given: Collection[str]) -> list[str]:
    """The options that the planner may set, because they are not among those `given`."""
    return [name for name in ("zero_stage", "shares", "offload") if name not in given]


@dataclass(frozen=True)
class Settled:
    """What the plan decides for this rank."""

    # Keywords of the optimizer, in the place of those that the user gave.
    keywords: dict[str, Any]
    # The labels of the buckets to keep gathered.
    kept: Sequence[str] = ()
    # The bytes that MLX may hold, its cache included.
    limit: int | None = None


def settle(
    args: SimpleNamespace, free: list[str], cluster: Cluster, say: Callable[[str, str], None]
) -> Settled:
    """All ranks: plan the run, if anything is left to choose or a budget must be kept."""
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
        if asked:
            return Settled({"memory_budget": budgets[cluster.rank]}, limit=args.memory_budget)
        return Settled({"stage": 3})
    if not automatic:
        free = []
    elif not cluster.comm.backend.send:
        # Unequal shards travel by send and receive.
        free = [name for name in free if name != "shares"]
    rate = link_rate(cluster, 2**19) if automatic and cluster.size > 1 else LINK_RATE
    answer = None
    with cluster.together(_PLANNING):
        if cluster.rank == 0:
            patience = min(*(machine.timeout for machine in machines), _LONGEST_WAIT) / 2
            answer = _ask_child(
                [vars(args) | {"ranks": cluster.size}, budgets, unused, free, rate],
                None if asked else patience,
            )
    answer = cluster.share(_PLANNING, answer)[0]
    if "error" in answer:
        if asked:
            raise InputError(answer["error"])
        say("plan", f"{answer['error']}. Trying stage 3 all the same")
        return Settled({"stage": 3})
    choice = Choice(**answer)
    for line in _explained(choice, args, choice.budgets):
        say("plan", line)
    keywords = {"stage": choice.stage, "shares": choice.shares, "offload": choice.offload}
    return Settled(keywords | {"memory_budget": None}, choice.kept, choice.budgets[cluster.rank])


def _explained(choice: Choice, args: SimpleNamespace, budgets: list[int]) -> list[str]:
    if args.zero_stage == "auto" and args.offload == "none":
        lines = [f"stage {choice.stage} is the fastest that fits: {_WHY[choice.stage]}"]
    else:
        lines = [f"stage {choice.stage} fits"]
    if choice.offload != args.offload:
        lines.append(
            f"frozen weights stay on disk, and an update reads {size_text(choice.bytes_read)}"
        )
    if choice.shares and choice.shares != args.shares:
        lines.append(
            f"the shares are {':'.join(map(str, choice.shares))}, as equal ones do not fit"
        )
    if choice.kept_units:
        lines.append(f"{choice.kept_units} units are kept in the memory that is left")
    peaks = dict.fromkeys(
        f"{size_text(p)} of {size_text(b)}" for p, b in zip(choice.peaks, budgets)
    )
    sent = size_text(choice.bytes_sent)
    return [*lines, f"ranks will peak at {', '.join(peaks)}, and send {sent} per update"]


def _ask_child(question: list[Any], seconds: float | None) -> Any:
    # Without -P the child would import the user's own files, such as a tokenize.py, from here.
    command = [sys.executable, "-P", "-m", __name__]
    try:
        child = subprocess.run(
            command, input=json.dumps(question), capture_output=True, text=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        return {"error": f"planning took over {seconds:g} s"}
    if child.returncode:
        cause = (child.stderr.strip() or f"exit status {child.returncode}").splitlines()[-1]
        return {"error": f"cannot plan this run ({cause}); name a stage and unset memory_budget"}
    return json.loads(child.stdout.splitlines()[-1])


def _fastest_in_unused_memory(
    planner: Planner, args: SimpleNamespace, stages: list[int], unused: list[int]
) -> Choice | None:
    """Other programs keep their memory, except for what the run cannot do without."""
    budgets = planner.budgets(args)
    if any(room < budget for room, budget in zip(unused, budgets)):
        planner.budget = list(map(min, budgets, unused))
        if choice := planner.choose(args, stages):
            return choice
        least = planner.peaks(planner.leanest(args), stages[-1])
        wanted = (max(room, math.ceil(peak * MARGIN)) for room, peak in zip(unused, least))
        planner.budget = list(map(min, budgets, wanted))
        if choice := planner.choose(args, stages):
            return choice
        planner.budget = budgets
    return planner.choose(args, stages)


def _choose(
    options: dict[str, Any], budgets: list[int], unused: list[int], free: list[str], rate: float
) -> Choice:
    args = SimpleNamespace(**options)
    planner = Planner(args, budgets, free, rate)
    stages = planner.stages(args) if args.zero_stage == "auto" else [args.zero_stage]
    if "zero_stage" in free and args.ranks > 1 and mx.default_device() == mx.gpu:
        # At stage 1 a GPU waits for a slower rank, as it does under stock, and Metal may kill it.
        stages = [stage for stage in stages if stage > 1]
    if choice := _fastest_in_unused_memory(planner, args, stages, unused):
        return choice
    peak = max(planner.peaks(planner.leanest(args), stages[-1]))
    fix = "lower max_seq_length or num_layers"
    if advice := advise(planner, args):
        advised, _ = advice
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
    try:
        reply = asdict(_choose(*json.load(sys.stdin)))
    except (ValueError, OSError) as error:
        reply = {"error": " ".join(str(error).split())}
    print(f"\n{json.dumps(reply)}")
