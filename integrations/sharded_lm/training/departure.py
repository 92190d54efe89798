"""When a machine leaves: what the others say, and how the same config resumes without it."""

import contextlib
import contextvars
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace

from sharded_lm.inputs.errors import printable
from sharded_lm.training import display
from sharded_optim import ClusterError
from sharded_optim.integration import Cluster

_how_to_resume = contextvars.ContextVar("how_to_resume", default="Use resume=True.")


@contextlib.contextmanager
def started_as(argv: Sequence[str]) -> Iterator[None]:
    """Around a run of the command, so that its last message can give the line that resumes it."""
    words = ["sharded_lm.lora", *argv]
    if "--resume" not in words:
        words.append("--resume")
    token = _how_to_resume.set(f"Run: {shlex.join(words)}")
    try:
        yield
    finally:
        _how_to_resume.reset(token)


@contextlib.contextmanager
def telling_what_is_safe(cluster: Cluster, what_is_safe: Callable[[], str]) -> Iterator[None]:
    """The loss of a rank ends in one message, whether MLX reports it or the watchdog gives up."""
    how = _how_to_resume.get()

    def advice() -> str:
        where = "on rank 0's machine, alone or as rank 0 of those that remain"
        return printable(f"{what_is_safe()} Resume {where}. {how}")

    if not os.environ.get("SHARDED_OPTIM_TRACEBACK"):
        cluster.watchdog.advice = advice
    try:
        with cluster.naming_loss():
            yield
    except ClusterError as error:
        if cluster.loss is None:
            raise
        raise ClusterError(f"{cluster.loss} {advice()}") from error
    finally:
        cluster.watchdog.advice = None


def fit_to_ranks(args: SimpleNamespace, given: set[str], ranks: int) -> None:
    """For a run that resumes: change the settings that were written for another number of ranks.

    A checkpoint does not depend on them, and each update is still of the same rows.
    """
    here = "1 rank" if ranks == 1 else f"{ranks} ranks"
    for name in ("shares", "row_shares"):
        if (shares := getattr(args, name)) and len(shares) != ranks:
            display.say(
                "note", f"{name} {_text(shares)} do not fit {here}, so this run ignores them"
            )
            setattr(args, name, None)
            given.discard(name)


def _text(shares: Sequence[float]) -> str:
    return ",".join(f"{share:g}" for share in shares)
