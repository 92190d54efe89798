"""The command `sharded_lm.lora`: `mlx_lm.lora` with a sharded optimizer."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from sharded_lm.inputs import options
from sharded_lm.inputs.errors import InputError
from sharded_lm.training.job import READING, Job
from sharded_optim import ClusterError
from sharded_optim.integration import Cluster, RankWarning, die_soon


def run(argv: Sequence[str] | None = None) -> None:
    """The command, raising its errors."""
    try:
        args = options.parse(argv)
    except InputError as error:
        Cluster(None, options.DEFAULTS["timeout"]).meet(READING, error=error)
        raise
    Job(args, Cluster(None, args.timeout)).run()


def main(argv: Sequence[str] | None = None) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "true"
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            run(argv)
    except (ValueError, OSError, ClusterError) as error:
        if os.environ.get("SHARDED_OPTIM_TRACEBACK"):
            raise
        print(f"sharded_lm.lora: error: {' '.join(str(error).split())}", file=sys.stderr)
        if argv is None:
            die_soon()
        raise SystemExit(1) from None


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    if mx.distributed.init().rank() == 0 or issubclass(category, RankWarning):
        print(f"warning: {message}", file=sys.stderr)


if __name__ == "__main__":
    main()
