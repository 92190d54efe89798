"""The losses of `metrics.jsonl` as a picture."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sharded_optim.integration import files


def draw(rows: Sequence[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure  # Slow to import, and only rank 0 needs it.

    series = {
        "training": [(row["iteration"], row.get("loss")) for row in rows],
        "validation": [(int(k), v) for row in rows for k, v in row.get("validations", {}).items()],
        "test": [(row["iteration"], row.get("test_loss")) for row in rows],
    }
    figure = Figure(figsize=(7, 4))
    axes = figure.subplots()
    for (label, points), style in zip(series.items(), ("C0.-", "C1o-", "C2s")):
        if finite := [point for point in points if point[1] is not None]:
            axes.plot(*zip(*finite), style, label=label)
            axes.legend(loc="upper right")
    axes.set(xlabel="iteration", ylabel="loss")
    with files.writing(path):
        figure.savefig(files.partial_of(path), format="png")
        files.publish(files.partial_of(path), path)
