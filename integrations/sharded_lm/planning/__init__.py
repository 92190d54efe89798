"""Will a run fit?

A `Planner` works from an `Outline` of the model. `auto` asks it before a run, with each rank's
`machine`, and a `report` for the command, which shows it as `text`. Where nothing fits, both give
`advice`, as `flags`.
"""
