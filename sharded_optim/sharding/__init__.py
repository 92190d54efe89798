"""One sharded model, from its assembly to `unshard()`.

A `Sharding` (in `lifecycle`) holds the `parts` that serve its plan, and `owners` keeps a model
from having two. `loop` takes in what a training loop hands over, and `gathered` lends the whole
model out for a while.
"""
