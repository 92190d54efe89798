"""Gather, release, regather and reduce-scatter.

`proxies` send the model's calls and reads to the `engine`, whose parts each do one job:

- `modules` knows the units and layers, `calls` which are running, and `passes` when gradients are
  being taken.
- `opening` gathers a unit, by `fetching` from its sources, and ties it to its placeholders.
- `layers` arranges each layer's `replay` in backward, and `lookup` serves embeddings.
- `tiles` calls blocks a few tokens at a time, and `folding` sends several micro-batches through
  them together, if the model is `foldable`.
- `functional` calls a module with other arrays, and `known` lists the modules that may be cut.
- `distinct` spares those modules padding and repeated tokens, by `wrapping` their calls.
- `backward` reduce-scatters the gradients.

`edits`, `rebinding` and `spoiled` catch changes to the weights, `scaling` serves float16, and
`guests` are models that are only run.
"""
