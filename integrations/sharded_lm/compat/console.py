"""mlx-lm's own display of a run, which counts from 1 after a resume and knows no time left."""

import contextlib
import os
from collections.abc import Iterator

from mlx_lm.cli_ui import make_console


@contextlib.contextmanager
def stock_display_off() -> Iterator[None]:
    """Points mlx-lm's shared console nowhere."""
    console = make_console()
    with open(os.devnull, "w", encoding="utf-8") as nowhere:
        console.file = nowhere
        try:
            yield
        finally:
            console.file = None  # type: ignore[assignment]
