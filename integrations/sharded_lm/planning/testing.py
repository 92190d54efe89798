"""Choosing the set-up of a model that is only tested: in memory if it fits, or else on disk."""

from collections.abc import Callable, Mapping
from typing import Any

from mlx.nn import Module

from sharded_optim import shard
from sharded_optim.integration import FOR_RUNNING, DoesNotFit, size_text, traffic_of


def shard_for_test(
    model: Module,
    keywords: Mapping[str, Any],
    may_offload: bool,
    insists: bool,
    say: Callable[[str, str], None],
) -> None:
    """All ranks. Unless it `insists` on the budget, the last set-up is tried whatever it needs."""
    own = {name: keywords[name] for name in FOR_RUNNING}
    tries = [own]
    if may_offload and own["offload"] == "none":
        tries.append(own | {"offload": "frozen"})
    if not insists:
        tries.append(tries[-1] | {"memory_budget": None})
    for one in tries:
        try:
            shard(model, **one)
            break
        except DoesNotFit:
            if one is tries[-1]:
                raise
    if one["offload"] != own["offload"]:
        read = size_text(sum(unit.read_forward for unit in traffic_of(model)))
        say("plan", f"the weights do not all fit, so each batch reads {read} of them from the disk")
