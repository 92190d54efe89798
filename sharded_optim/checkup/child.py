"""The checks that need mlx-lm, which each rank runs in a process of its own.

That keeps mlx-lm out of this one, and gives a peak that holds nothing else.
"""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple

from ..distributed.cluster import Cluster

# Its last line is a JSON list of findings. -P keeps the user's own files off its import path.
_COMMAND = [sys.executable, "-P", "-m", "sharded_lm.checkup"]
_LONGEST_SECONDS = 600
_POLL_SECONDS = 0.2
_CHECKING = "checking the loss and the planner"


class Finding(NamedTuple):
    """What one check saw. A "warning" is a figure that is off; "failed" is a wrong value."""

    check: str
    verdict: Literal["ok", "warning", "failed"]
    text: str


def findings_by_rank(cluster: Cluster) -> list[list[Finding]]:
    """All ranks."""
    with ThreadPoolExecutor(1) as pool:
        mine = pool.submit(_run)
        # The ranks go on meeting, so that a slower machine is not taken for one that is stuck.
        while not all(cluster.share(_CHECKING, mine.done())):
            time.sleep(_POLL_SECONDS)
    shared = cluster.share(_CHECKING, mine.result())
    return [[Finding(*fields) for fields in findings] for findings in shared]


def _run() -> list[Finding]:
    try:
        child = subprocess.run(
            _COMMAND,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_LONGEST_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return [Finding("trial run", "failed", f"it did not end in {_LONGEST_SECONDS} s")]
    if child.returncode:
        last_words = child.stderr.strip().rpartition("\n")[2]
        text = f"it ended with status {child.returncode} ({last_words})"
        return [Finding("trial run", "failed", text)]
    return [Finding(*fields) for fields in json.loads(child.stdout.splitlines()[-1])]
