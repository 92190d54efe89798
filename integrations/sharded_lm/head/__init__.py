"""Losses that never hold all the logits.

`twin` runs a model's own code for its head alone, and `proof` shows that this treats each token
by itself and equals the model's `true_call`. `verdicts` has it proved again after a change, and
`split` gives a head that has passed. `chunks` takes its gradients a few tokens at a time, for the
mean `loss` and for the values `per_token`.
"""
