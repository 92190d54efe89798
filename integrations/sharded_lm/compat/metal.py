"""Errors of Metal that the user can cure, and that MLX passes on with no advice."""


def explained(error: RuntimeError) -> str | None:
    """A message with the cause and the fix, or None if this error is not one that we know."""
    if "Impacting Interactivity" not in str(error):
        return None
    return (
        f"macOS stopped the GPU's work because it held up the display ({error}). Run again with "
        "--resume, and with AGX_RELAX_CDM_CTXSTORE_TIMEOUT=1 in the environment or the display "
        "asleep."
    )
