"""What a rank holds between steps.

The `Store` has the shards, which `loading` fills. `placeholders` stand in for weights, `status`
records faults and skipped updates, and `sync` makes the ranks meet around a compiled step.
`integrity` knows of any change that was cut short.

The `disk` holds what is offloaded, in a `scratch` folder: `frozen` weights, which a step takes
through `reads` and `rows`, and training state, which goes there by `spill`.
"""
