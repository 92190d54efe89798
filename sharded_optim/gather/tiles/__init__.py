"""Tiles: a block takes a batch a little at a time, while its weights are there.

`blocks` is the engine's part. It makes a `call` on a plain copy of the block for each tile, and
`running` makes those calls in turn, in forward and again in backward. A batch is cut by `rows`,
and a long row by `positions`, where the modules are known to allow it. A block that is not known
is cut by rows only at the user's word, and only if it passes a small `trial`.
"""
