"""A step's memory and time, without running it.

An `Estimate` traces a few of the model's `blocks`, with its `loops` folded, on a `paper` disk and
cluster. `lifetimes` then plays the graph in MLX's `order`, with what MLX's `kernels` allocate,
the `strides` of its views, and the `queues` of its devices. From that come the `peaks` and the
`work`, which the `clock` turns into seconds at a machine's `speeds`. `forward` plays a model that
is only run, and `one_block` sets a block's figures beside measured ones.
"""
