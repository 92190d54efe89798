"""From the trainer's gradients to new state.

`gradients` checks them, with the help of `treatment` and of a `report` from each rank. `moments`
applies them, a piece at a time by `pacing`. `plain_state` shows the moments under the plain
optimizer's keys, and `settings` notices when that optimizer changes.
"""
