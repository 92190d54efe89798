"""Tiles: a block takes a batch a little at a time, while its weights are there.

`blocks` is the engine's part. It takes a `blueprint` of the block, so that plain copies can be
called, and `running` makes those calls in turn, in forward and again in backward. A batch is cut
by rows, and a long row by `positions`, only where a `proof` shows that the result is the same.
"""
