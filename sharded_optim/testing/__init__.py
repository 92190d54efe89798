"""Test doubles for `mx.distributed`: many ranks in one process."""

from .fake import run_ranks
from .rehearsal import rehearse

__all__ = ["rehearse", "run_ranks"]
