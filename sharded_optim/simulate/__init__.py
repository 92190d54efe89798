"""A step's memory without running it.

An `Estimate` traces a few of the model's `blocks`, with its `loops` folded, on a `paper` disk and
cluster. `lifetimes` then plays the graph in MLX's `order`, with what MLX's `kernels` allocate,
the `strides` of its views, and the `queues` of its devices. `forward` does so for inference.
"""
