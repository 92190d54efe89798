"""A loss that never holds all the logits.

`twin` runs a model's own code for its head alone, `proof` shows that this treats each token by
itself, and `loss` takes the tokens a chunk at a time.
"""
