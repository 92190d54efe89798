"""The losses of `metrics.jsonl` as a picture."""

import importlib
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sharded_lm.inputs.errors import printable
from sharded_optim.integration import files

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LONGEST_TITLE = 70


def import_library() -> None:
    """It is slow to import, so this is for a moment when rank 0 would only wait."""
    importlib.import_module("matplotlib.figure")


def draw(rows: Sequence[dict[str, Any]], title: str, best: int | None, path: Path) -> None:
    """`best` is the iteration whose weights are in `best/`, if any are."""
    with files.writing(path), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # Of a title in another script.
        figure_of(rows, title, best).savefig(files.partial_of(path), format="png")
        files.publish(files.partial_of(path), path)


def figure_of(rows: Sequence[dict[str, Any]], title: str, best: int | None) -> "Figure":
    from matplotlib.figure import Figure  # Only rank 0 needs it.

    series = {
        "training": [(row["iteration"], row.get("loss")) for row in rows],
        "validation": [(int(k), v) for row in rows for k, v in row.get("validations", {}).items()],
        "test": [(row["iteration"], row.get("test_loss")) for row in rows],
    }
    of_pairs = ("margin", "accuracy") if any("margin" in row for row in rows) else ()
    figure = Figure(figsize=(7, 4 + 2 * len(of_pairs)), layout="constrained")
    axes, *below = figure.subplots(1 + len(of_pairs), sharex=True, squeeze=False)[:, 0]
    for own, name in zip(below, of_pairs):
        for key, style in ((name, "C0.-"), (f"val_{name}", "C1o-"), (f"test_{name}", "C2s")):
            if found := [(row["iteration"], row[key]) for row in rows if row.get(key) is not None]:
                own.plot(*zip(*found), style)
        own.set(ylabel="share ranked rightly" if name == "accuracy" else name)
    for (label, points), style in zip(series.items(), ("C0.-", "C1o-", "C2s")):
        if finite := [point for point in points if point[1] is not None]:
            axes.plot(*zip(*finite), style, label=label)
    resumes = [row["resumed_after"] for row in rows if "resumed_after" in row]
    for number, iteration in enumerate(resumes):
        axes.axvline(iteration, color="grey", linestyle=":", label=None if number else "resumed")
    for iteration, loss in series["validation"]:
        if iteration == best and loss is not None:
            axes.plot(iteration, loss, "C3*", markersize=14, label="best weights")
            break
    if axes.lines:
        axes.legend(loc="upper right")
    if len(title) > _LONGEST_TITLE:
        title = f"…{title[-_LONGEST_TITLE:]}"
    axes.set_title(printable(title), parse_math=False)
    axes.set(ylabel="loss")
    figure.axes[-1].set(xlabel="iteration")
    return figure
