"""Choosing the set-up of a run that is about to start, and refusing one that cannot fit.

Rank 0 plans in a child process, because planning rehearses, and so takes over `mx.distributed`.
"""

import json
import subprocess
import sys
from collections.abc import Callable, Collection
from dataclasses import asdict
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from sharded_lm.inputs.errors import InputError
from sharded_lm.planning.advice import advise, flags_for
from sharded_lm.planning.machine import machine_identity
from sharded_lm.planning.planner import LINK_RATE, MARGIN, Choice, Planner
from sharded_optim.integration import Cluster, link_rate, machine_memory, size_text

_PLANNING = "planning the memory"
# A CPU reports all of the machine's memory. macOS gives a GPU about this much of it.
_USABLE_BY_CPU = 0.75
# A plan that no one asked for gets half of this, or of the time that the other ranks will wait.
_LONGEST_WAIT = 600
_WHY = {
    1: "the weights and their gradients fit on every rank",
    2: "the weights fit on every rank, so none is sent twice",
    3: "the whole weights do not fit beside the rest",
}


def left_to_us(given: Collection[str]) -> list[str]:
    return [name for name in ("zero_stage", "shares", "offload") if name not in given]


def settle(
    args: SimpleNamespace, free: list[str], cluster: Cluster, say: Callable[[str, str], None]
) -> dict[str, Any]:
    """All ranks: the keywords for the optimizer that a plan decides."""
    cpu = mx.default_device() == mx.cpu
    mine = [args.memory_budget, machine_memory(), machine_identity(), cpu, args.timeout]
    given, machines, hosts, on_cpu, timeouts = zip(*cluster.share(_PLANNING, mine))
    automatic = args.zero_stage == "auto"
    if not args.zero_stage or not (automatic or any(given)):
        return {}
    # Whoever names no limit and no stage is never stopped by a plan, which could be wrong.
    asked = any(given) or "zero_stage" not in free
    if not asked:
        usable = (_USABLE_BY_CPU if cpu else 1 for cpu in on_cpu)
        machines = tuple(int(m * u / hosts.count(h)) for m, u, h in zip(machines, usable, hosts))
    budgets = [own or machine for own, machine in zip(given, machines)]
    if not args.train:
        return {"memory_budget": budgets[cluster.rank]} if asked else {"stage": 3}
    free = [n for n in free if automatic and (n != "shares" or cluster.comm.backend.send)]
    rate = link_rate(cluster, 2**19) if automatic and cluster.size > 1 else LINK_RATE
    answer = None
    with cluster.together(_PLANNING):
        if cluster.rank == 0:
            answer = _ask_child(
                [vars(args) | {"ranks": cluster.size}, budgets, free, rate],
                None if asked else min(*timeouts, _LONGEST_WAIT) / 2,
            )
    answer = cluster.share(_PLANNING, answer)[0]
    if "error" in answer:
        if asked:
            raise InputError(answer["error"])
        say("plan", f"{answer['error']}. Trying stage 3 all the same")
        return {"stage": 3}
    choice = Choice(**answer)
    for line in _explained(choice, args, budgets):
        say("plan", line)
    budget = choice.memory_budgets[cluster.rank] if choice.memory_budgets else None
    return {"stage": choice.stage, "memory_budget": budget} | {
        "shares": choice.shares,
        "offload": choice.offload,
    }


def _explained(choice: Choice, args: SimpleNamespace, budgets: list[int]) -> list[str]:
    reason = (
        f"is the fastest that fits: {_WHY[choice.stage]}" if args.zero_stage == "auto" else "fits"
    )
    lines = [f"stage {choice.stage} " + ("fits" if args.offload != "none" else reason)]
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


def _choose(options: dict[str, Any], budgets: list[int], free: list[str], rate: float) -> Choice:
    args = SimpleNamespace(**options)
    planner = Planner(args, budgets, free, rate)
    stages = planner.stages(args) if args.zero_stage == "auto" else [args.zero_stage]
    if "zero_stage" in free and args.ranks > 1 and mx.default_device() == mx.gpu:
        # There a GPU waits for a slower rank, as it does under stock, and Metal may kill it.
        stages = [stage for stage in stages if stage > 1]
    if choice := planner.choose(args, stages):
        return choice
    peak = max(planner.peaks(planner.leanest(args), stages[-1]))
    fix = "lower max_seq_length or num_layers"
    if advice := advise(planner, args):
        flags = flags_for(args, advice[0]) + ["--zero-stage auto"] * (args.zero_stage != "auto")
        more = f"on {advice[0].ranks} machines " * (advice[0].ranks > args.ranks)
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
