"""Around mlx-lm's trainer.

A `Job` is the command's run, and `train` adds saves (`output`), resume (`position`), `metrics`,
`signals` and our part of the `display`.
"""
