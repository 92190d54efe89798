"""Losses that never hold all the logits.

`twin` calls a copy of a model for its head alone, with `hooks` in the place of the backbone, and
`reach` finds the code that this runs. `separable` reads from the head's operations whether it
treats each token alone. `split` gives a head that does, and otherwise the logits. `chunks` takes
its gradients a few tokens at a time, for the mean `loss` and for the values `per_token`.
"""
