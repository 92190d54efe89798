"""The parts of `sharded_lm.fuse`.

`shards` writes the weights, `destination` puts a finished model in its place or changes nothing,
and `losses` tells what the fused model lacks.
"""
