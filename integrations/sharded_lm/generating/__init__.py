"""The parts of `sharded_lm.generate`.

`loading` takes the weights out of a lazy model's layers, and `streaming` lends them back for each
call. `needs` traces a generation to see what else takes memory, `choice` picks the layers that
stay, and `session` puts these in place of mlx-lm's `load` and `generate`.
"""
