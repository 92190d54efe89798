"""Choosing the stage of a run that is about to start, and refusing one that cannot fit.

Rank 0 plans in a child process, because planning rehearses, and so takes over `mx.distributed`.
"""

import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import asdict
from types import SimpleNamespace
from typing import Any

from sharded_lm.inputs.errors import InputError
from sharded_lm.planning.planner import MARGIN, Choice, Planner
from sharded_optim.integration import Cluster, machine_memory, size_text

_PLANNING = "planning the memory"


def settle(
    args: SimpleNamespace, cluster: Cluster, say: Callable[[str, str], None]
) -> dict[str, Any]:
    """All ranks: `stage` and `memory_budget` for the optimizer, where a budget decides them."""
    budgets = cluster.share(_PLANNING, [args.memory_budget, machine_memory()])
    if args.zero_stage != "auto" and not any(given for given, _ in budgets):
        return {}
    budget = min(given or machine for given, machine in budgets)
    if not args.train:
        return {"memory_budget": budget}
    answer = None
    with cluster.together(_PLANNING):
        if cluster.rank == 0:
            answer = _ask_child(vars(args) | {"ranks": cluster.size, "memory_budget": budget})
    answer = cluster.share(_PLANNING, answer)[0]
    if "error" in answer:
        raise InputError(answer["error"])
    choice = Choice(**answer)
    reason = "sends the least of the stages that fit" if args.zero_stage == "auto" else "fits"
    kept = f" with {choice.kept_units} units kept" if choice.kept_units else ""
    say(
        "plan",
        f"stage {choice.stage} {reason} in {size_text(budget)}: it will peak at "
        f"{size_text(choice.peak_bytes)}{kept}, and send {size_text(choice.bytes_sent)} per update",
    )
    return {"stage": choice.stage, "memory_budget": choice.memory_budget}


def _ask_child(options: dict[str, Any]) -> Any:
    command = [sys.executable, "-m", __name__]
    child = subprocess.run(command, input=json.dumps(options), capture_output=True, text=True)
    if child.returncode:
        cause = (child.stderr.strip() or f"exit status {child.returncode}").splitlines()[-1]
        return {"error": f"cannot plan this run ({cause}); name a stage and unset memory_budget"}
    return json.loads(child.stdout.splitlines()[-1])


def _choose(args: SimpleNamespace) -> Choice:
    planner = Planner(args, args.memory_budget)
    stages = planner.stages(args) if args.zero_stage == "auto" else [args.zero_stage]
    if choice := planner.choose(args, stages):
        return choice
    peak = planner.peak(args, stages[-1]).total
    raise InputError(
        f"this run cannot fit in {size_text(planner.budget)}: at stage {stages[-1]} it would peak "
        f"at {size_text(peak)} on each of {args.ranks} ranks, and needs {MARGIN - 1:.0%} to spare; "
        f"sharded_lm.plan --ranks {args.ranks}, with the same options, finds settings that fit"
    )


if __name__ == "__main__":
    try:
        reply = asdict(_choose(SimpleNamespace(**json.load(sys.stdin))))
    except (ValueError, OSError) as error:
        reply = {"error": str(error)}
    print(f"\n{json.dumps(reply)}")
