"""What a rank holds between steps.

The `Store` has the shards, which `loading` fills. `placeholders` stand in for weights, `status`
records faults and skipped updates, and `sync` makes the ranks meet around a compiled step.
"""
