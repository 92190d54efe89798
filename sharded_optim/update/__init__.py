"""From the trainer's gradients to new state.

`gradients` checks them, with the help of `treatment`, and `moments` applies them. `plain_state`
shows the moments under the plain optimizer's keys, and `settings` notices when it changes.
"""
