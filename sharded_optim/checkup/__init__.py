"""What the doctor runs: a `trial` of training, and the `benchmark` that is made of such trials."""
