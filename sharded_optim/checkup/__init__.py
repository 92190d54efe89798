"""What the doctor runs: a `trial` of training, and the `benchmark` that is made of such trials.

The checks that need mlx-lm run in a `child` process, and so does the timing of `speeds`.
"""
