"""Which rank holds which elements, and in what form.

`units` finds the parameters, `pieces` packs them into messages, a `Partition` shares each piece
out, and an `Encoding` stores a shard. `structure` undoes changes to the tree of modules,
and `surroundings` finds what their code reads besides its arguments.
"""
