"""A loss that never holds all the logits.

`twin` runs a model's own code for its head alone, and `proof` shows that this treats each token
by itself and equals the model's `true_call`. `verdicts` has it proved again after a change, and
`loss` takes the tokens a chunk at a time.
"""
