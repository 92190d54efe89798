"""The objective that the options name."""

from types import SimpleNamespace

from sharded_lm.objectives.base import Objective
from sharded_lm.objectives.dpo import Dpo
from sharded_lm.objectives.sft import Sft


def objective_of(args: SimpleNamespace) -> Objective:
    return Dpo(args.dpo_beta) if args.objective == "dpo" else Sft()
