"""A run's last words: did it get better, where are its weights, and what comes next?"""

import math
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sharded_lm.training.batcher import Scores
from sharded_lm.training.folder import BEST, best_iteration, metrics_rows


def scores_text(scores: Scores) -> str:
    text = f"{scores['loss']:.3f}"
    if "accuracy" in scores:
        text += f" (margin {scores['margin']:.3f}, {scores['accuracy']:.0%} ranked rightly)"
    return text


def test_lines(tuned: Scores, base: Scores | None) -> Iterator[str]:
    def described(name: str, scores: Scores) -> str:
        text = f"{name} loss {scores_text(scores)}"
        if "accuracy" not in scores:
            text += f", {name} ppl {math.exp(min(scores['loss'], 700)):.3f}"
        return f"{text}."

    yield described("Test", tuned)
    if base and "accuracy" in base:
        yield f"Base loss {base['loss']:.3f}. The base is the reference, so its margin is 0."
    elif base:
        yield f"{described('Base', base)} That is before tuning, on the same targets."


def lines(folder: Path, model: str) -> Iterator[tuple[str, str]]:
    """Rank 0's. Each is a verb for the display and a text."""
    rows: list[dict[str, Any]] = list(metrics_rows(folder))
    found = (item for row in rows for item in row.get("validations", {}).items())
    losses = {int(iteration): loss for iteration, loss in found if loss is not None}
    weights, kept = folder, best_iteration(folder)
    if losses:
        best, last = min(losses, key=losses.__getitem__), max(losses)
        before = f"{losses[0]:.3f} before, " if 0 in losses else ""
        text = f"validation loss: {before}{losses[best]:.3f} at its best (iteration {best:,}), "
        yield "done", f"{text}{losses[last]:.3f} at the end"
        if best != last and kept == best:
            weights = folder / BEST
        elif best != last:
            yield "note", "the last weights are not the best. To keep those too, set keep_best"
    which = "best" if losses and (weights != folder or best == last) else "last"
    yield "done", f"the {which} weights are in {weights}"
    given = ["--model", model, "--adapter-path", str(weights)]
    yield "next", shlex.join(["sharded_lm.generate", *given, "--prompt", "Hello"])
    yield "next", shlex.join(["sharded_lm.fuse", *given, "--save-path", "fused"])
