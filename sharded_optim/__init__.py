"""ZeRO-1, 2 and 3 for MLX, as a drop-in optimizer."""

from .errors import CheckpointError, ClusterError
from .optimizer import ShardedOptimizer

__all__ = ["CheckpointError", "ClusterError", "ShardedOptimizer"]
