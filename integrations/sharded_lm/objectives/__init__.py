"""What a run minimizes. Each objective is one module, which turns per-token values into a loss.

`base` says what one must offer, and `choose` makes the one that the options name.
"""
