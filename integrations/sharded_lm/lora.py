"""The command `sharded_lm.lora`: `mlx_lm.lora` with a sharded optimizer."""

import contextlib
import gc
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from huggingface_hub.utils.tqdm import disable_progress_bars

from sharded_lm.compat import metal
from sharded_lm.inputs import options
from sharded_lm.inputs.errors import InputError, error_lines
from sharded_lm.training import departure
from sharded_lm.training.job import Job
from sharded_lm.training.preflight import READING
from sharded_optim import ClusterError
from sharded_optim.integration import Cluster, RankWarning, die_soon

_SHARING_KEYS = ("resume", "zero_stage", "shares", "row_shares")


def run(argv: Sequence[str] | None = None, quiet: bool = False) -> None:
    """The command, raising its errors. With `quiet`, only rank 0's process prints."""
    try:
        args, given, findings = options.read(argv)
    except InputError as error:
        Cluster(None, options.DEFAULTS["timeout"]).meet(READING, error=error)
        raise
    cluster = Cluster(None, args.timeout)
    with contextlib.ExitStack() as held:
        if cluster.rank and quiet:
            _silence(held)
        held.enter_context(departure.started_as(sys.argv[1:] if argv is None else argv))
        if findings.wrong().isdisjoint(_SHARING_KEYS) and args.resume and args.zero_stage:
            departure.fit_to_ranks(args, given, cluster.size)
        try:
            Job(args, given, findings, cluster, held).run()
        except RuntimeError as error:
            if message := metal.explained(error):
                raise ClusterError(message) from error
            raise


def _silence(held: contextlib.ExitStack) -> None:
    """Rank 0 prints what the libraries would print here."""
    held.enter_context(contextlib.redirect_stdout(held.enter_context(open(os.devnull, "w"))))  # noqa: SIM115
    disable_progress_bars()
    logging.getLogger("transformers").setLevel(logging.ERROR)
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)


def main(argv: Sequence[str] | None = None) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "true"
    if argv is None:
        gc.freeze()  # Or the collector would walk all that was imported, again and again.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            run(argv, quiet=True)
    except (ValueError, OSError, ClusterError) as error:
        if os.environ.get("SHARDED_OPTIM_TRACEBACK"):
            raise
        print(error_lines("sharded_lm.lora", error), file=sys.stderr)
        if argv is None:
            die_soon()
        raise SystemExit(1) from None


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    if mx.distributed.init().rank() == 0 or issubclass(category, RankWarning):
        print(f"warning: {message}", file=sys.stderr)


if __name__ == "__main__":
    main()
