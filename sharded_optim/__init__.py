"""ZeRO-1, 2 and 3 for MLX, as a drop-in optimizer."""

from .errors import CheckpointError, ClusterError
from .optimizer import ShardedOptimizer
from .startup import shard

__all__ = ["CheckpointError", "ClusterError", "ShardedOptimizer", "shard"]
