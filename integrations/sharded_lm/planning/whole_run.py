"""From one update to the whole run: its hours, and what it writes to the disk."""

import math
from dataclasses import dataclass

from sharded_lm.inputs.data import iters_for
from sharded_lm.planning.planner import Planner
from sharded_lm.planning.set_up import Choice
from sharded_optim.integration import size_text

# Apple states no figure. Other makers rate an SSD for about 600 times its size.
_LIFE_OF_512_GB = 600 * 512e9
_REAL_SHARE = 0.03


@dataclass(frozen=True)
class WholeRun:
    updates: int
    seconds: float
    # On the rank that stores most, as if it were also rank 0, which saves.
    space: int
    saved: int
    written: int


def whole_run(planner: Planner, choice: Choice) -> WholeRun:
    args, rows, set_up = planner.args, planner.workload, choice.set_up
    iters = iters_for(args, rows.training) if args.epochs and rows.training else args.iters
    iters = max(0, iters)
    updates = iters // args.grad_accumulation_steps
    estimate = planner.traces.estimate(args, set_up)
    weights, checkpoint = estimate.saved_bytes()
    # Each save writes the main weights file and a numbered one.
    each_save = 2 * weights + (checkpoint if args.keep_checkpoints else 0)
    saved = math.ceil(iters / args.save_every) * each_save
    space = max(planner.costs(set_up, rank).disk.space for rank in range(args.ranks))
    # A weight that the loader has stacked or cast is in no file, and is copied once.
    in_files = {
        (str(array.dtype), array.nbytes) for array in planner.traces.outline.tensors().values()
    }
    copied = (p for p in estimate.weights_on_disk() if (str(p.dtype), p.nbytes) not in in_files)
    space += sum(param.nbytes for param in copied) + choice.lower_bytes

    seconds = updates * choice.seconds + (space + saved) / planner.speeds[0].write
    # All but rank 0's own part of a save crosses the link.
    seconds += saved * (1 - 1 / args.ranks) / planner.link_rate
    validations = len({1, iters}) + (iters - 1) // args.steps_per_eval if iters else 0
    wanted = args.val_batches * args.batch_size
    if rows.training:
        wanted = rows.validation if wanted < 0 else min(wanted, rows.validation)
    an_update = args.batch_size * args.grad_accumulation_steps
    seconds += validations * max(0, wanted) / an_update * choice.times.validation
    return WholeRun(updates, seconds, space, saved, space + updates * choice.bytes_written + saved)


def wear_warning(written: float) -> str:
    """Empty unless writing so many bytes would take a real share of an SSD's life."""
    if (share := written / _LIFE_OF_512_GB) < _REAL_SHARE:
        return ""
    return (
        f"this run will write {size_text(written)}, which is {share:.0%} of what a 512 GB SSD is "
        "usually rated for in its life, and a Mac's cannot be replaced. For fewer writes, raise "
        "grad_accumulation_steps or save_every, or set lean_state; or put offload_dir on an "
        "external SSD"
    )
