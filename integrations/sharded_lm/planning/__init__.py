"""What will fit, and how long it will take.

The model's `outline` and the `workload` of its data give `traces` of one pass through a few blocks
of each kind. From those come the `figures` of each `set_up`, among which the `planner` chooses by
each `machine`'s memory and `pace`. A run asks through `auto`. The
command adds `advice`, `alternatives`, the `whole_run` and its `causes`, and gives a `report` as
JSON or as `text`.
"""
