"""Around mlx-lm's trainer.

A `Job` is the command, and `train` the function. Both make a `Run`, which adds saves (`folder`,
`output`), resume (`position`), weighted `batches`, `signals`, and `reports` for the `display`,
the `metrics` and their `plot`.
"""
