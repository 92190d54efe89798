"""The parts of `sharded_lm.fuse`.

`job` holds what was asked for. `layers` merges the adapters in as many bits as they need, and
`as_mlx`, `as_transformers`, `as_peft` and `gguf` each write one format, through `shards` and
`side_files`. `destination` puts the finished folder in its place, or changes nothing.
"""
