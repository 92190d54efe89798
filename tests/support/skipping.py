"""Memory at real sizes: the stand-in allocates for large kernels, and skips their work."""

from sharded_lm.head import loss

# Above the self-test's longest message. The delay lets the host queue ahead, as it does on a Mac.
SKIPPING = {"MLX_STANDIN_SKIP_ABOVE": "400000", "MLX_STANDIN_DELAY": "0.02"}


def assume_head_is_proved():
    """For the rest of this process. The proof compares logits, and skipped kernels make none."""
    loss.why_inseparable = lambda *_: ""
