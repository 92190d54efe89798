"""Around mlx-lm's trainer.

A `Job` is the command, which starts with a `preflight`, and `train` is the function. Both make a
`Run`, which follows a `schedule`. Its `feed` takes an update's rows from the `batcher`, unless the
caller brings `batches` of their own. `plain` does the same for an optimizer that is not sharded.
`steering` changes the layout as the run goes on, `lower` keeps the frozen blocks' outputs, and
`reference` keeps DPO's.

The run adds saves (`folder`, `output`), resume (`checkpointer`, `position`), `signals`, a message
at a rank's `departure`, and `reports` for the `display`, the `metrics` and their `plot`, and for
what was `expected`. The command ends with `testing` and its `outcome`.
"""
