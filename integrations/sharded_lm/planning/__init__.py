"""What will fit, and how long it will take.

From an `outline` of the model come `traces` of its step, and the `planner` chooses among set-ups
by them and by each `machine`'s memory and `pace`. A run asks through `auto`. The command adds
`advice`, `alternatives` and the `whole_run`, and gives a `report` as JSON or as `text`.
A model that is only tested needs no trace (`testing`).
"""
