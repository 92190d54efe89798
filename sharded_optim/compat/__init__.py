"""All that leans on MLX's internals. `probes.check_mlx` fails clearly when they change.

- Seeing: `transforms` into tracing, `capture` into what `mx.compile` captures, `arrays`, `history`
  and `graph` into arrays, `formulas` into a function, and `library` into modules and optimizers.
- Steering: `scheduling`, `loads` and `allocator` for memory and waits, `fanout` for the time to
  compile, and `compiling` for whether to.
- Avoiding MLX's faults: `attention` on Metal, and `merging` in `mx.compile`.
"""
