"""Memory at real sizes: the stand-in allocates for large kernels, and skips their work."""

import contextlib

from sharded_optim.distributed import selftest
from sharded_optim.integration import trials_assumed
from sharded_optim.state.status import Status

# The delay lets the host queue ahead, as it does on a Mac.
SKIPPING = {"MLX_STANDIN_SKIP_ABOVE": "10000", "MLX_STANDIN_DELAY": "0.005"}
_for_good = contextlib.ExitStack()


def skip_checks():
    """For this whole process. Trials and checks need values, and skipped kernels make none."""
    _for_good.enter_context(trials_assumed())
    selftest._LENGTHS = (5, 5, 103, 5)
    flag = Status.flag
    Status.flag = lambda status, fault, found: flag(status, fault, found & False)
