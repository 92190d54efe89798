"""Holding a function of ours under one of mlx-lm's global names, for the length of a run."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

_lock = threading.Lock()
_runs: Counter[tuple[ModuleType, str]] = Counter()
_originals: dict[tuple[ModuleType, str], Any] = {}


@contextlib.contextmanager
def standing_in(file: ModuleType, name: str, ours_for: Callable[[Any], Any]) -> Iterator[None]:
    """Runs may nest or overlap in threads. The first swaps the function, the last undoes that."""
    place = file, name
    with _lock:
        if not _runs[place]:
            _originals[place] = getattr(file, name)
            setattr(file, name, ours_for(_originals[place]))
        _runs[place] += 1
    try:
        yield
    finally:
        with _lock:
            _runs[place] -= 1
            if not _runs[place]:
                setattr(file, name, _originals.pop(place))
