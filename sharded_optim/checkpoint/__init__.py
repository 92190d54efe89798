"""Saving and loading: `checkpoints` are a `manifest` and a `tensorfile`, written as `files`."""
