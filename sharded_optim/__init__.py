"""ZeRO-1, 2 and 3 for MLX, as a drop-in optimizer."""

from .backends import ClusterError
from .checkpoint import CheckpointError
from .optimizer import ShardedOptimizer

__all__ = ["CheckpointError", "ClusterError", "ShardedOptimizer"]
