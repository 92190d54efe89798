"""All that leans on MLX's internals. `docs/architecture.md` lists each thing with its probe.

- Seeing: `transforms` into tracing, `arrays` and `handles` into an array, `history` and `graph`
  into what leads to it, `formulas` into a function, `library` into modules and optimizers, and
  `checkpointing` into a trainer's wrapper.
- Steering: `scheduling`, `loads` and `allocator` for memory and waits, `fanout` for the time to
  compile, and `compiling` for whether to.
- Avoiding MLX's faults: `attention` on Metal, and `merging` in `mx.compile`.
- Refusing an MLX that has changed: `probes`.
"""
