"""Around mlx-lm's trainer.

A `Job` is the command, which starts with a `preflight`, and `train` is the function. Both make a
`Run`, which adds saves (`folder`, `output`), resume (`checkpointer`, `position`), a `feed` of
weighted `batches` with their `folding`, `signals`, a message at a rank's `departure`, and `reports`
for the `display`, the `metrics` and their `plot`, and for what was `expected`.
"""
