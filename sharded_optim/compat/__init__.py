"""All that leans on MLX's internals. `probes.check_mlx` fails clearly when they change.

`transforms` sees into tracing, `arrays`, `history` and `graph` into arrays, `formulas` into a
function, and `library` into modules and optimizers. `scheduling` and `fanout` steer memory and
compile time.
"""
