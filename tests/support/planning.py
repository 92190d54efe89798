"""Short ways to ask the planner about the options as they are given."""

from dataclasses import replace

from sharded_lm.planning.planner import Planner


def peak(args, stage, skip_blocks=True, **changes):
    """`changes` are to the set-up."""
    planner = Planner(args)
    planner.traces.skips_blocks = skip_blocks
    return planner.peak(replace(planner.given(stage), **changes))
