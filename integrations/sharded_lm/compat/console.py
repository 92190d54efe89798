"""mlx-lm's own display of a run, which counts from 1 after a resume and knows no time left."""

import contextlib
import importlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def stock_display_off() -> Iterator[None]:
    """Points mlx-lm's shared console nowhere. Releases that have none print as they like."""
    try:
        console = importlib.import_module("mlx_lm.cli_ui").make_console()
    except (ImportError, AttributeError):
        yield
        return
    with open(os.devnull, "w", encoding="utf-8") as nowhere:
        console.file = nowhere
        try:
            yield
        finally:
            console.file = None
