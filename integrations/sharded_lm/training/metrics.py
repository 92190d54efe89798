"""`metrics.jsonl` and its plot: a row for each of the trainer's reports."""

import datetime
import json
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sharded_lm.training import plot
from sharded_lm.training.folder import METRICS, PLOT, best_iteration, metrics_rows
from sharded_optim.integration import Cluster, files

REPORTING = "writing metrics.jsonl"
_SECONDS_BETWEEN_PLOTS = 60


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Metrics:
    """Every method is for all ranks. Rows after iteration `done` are dropped, to be made again."""

    def __init__(self, cluster: Cluster, folder: Path, done: int, title: str) -> None:
        self._title = title
        # It goes into this run's first row.
        self._resumed = {"resumed_after": done} if done else {}
        self._cluster, self._path = cluster, folder / METRICS
        self._rows: list[dict[str, Any]] = []
        self._validations: dict[str, float | None] = {}
        self._latest: dict[str, float | None] = {}
        self._plotted = time.monotonic()
        with cluster.together(REPORTING), files.writing(self._path):
            if cluster.rank == 0:
                self._rows = [row for row in metrics_rows(folder) if row["iteration"] <= done]
                self._rewrite()

    def add_validation(self, iteration: int, scores: Mapping[str, float]) -> None:
        """It goes into the next row, so that every row has a training loss."""
        self._validations[str(iteration)] = _finite(scores["loss"])
        self._latest = {f"val_{name}": _finite(value) for name, value in scores.items()}

    def add(self, row: dict[str, Any]) -> None:
        row = {key: _finite(value) for key, value in row.items()}
        row["time"] = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
        if validations := self._validations:
            row |= self._latest | {"validations": validations}
        row |= self._resumed
        self._validations, self._resumed = {}, {}
        with self._cluster.together(REPORTING), files.writing(self._path):
            if self._cluster.rank == 0:
                self._rows.append(row)
                with open(self._path, "a", encoding="utf-8") as file:
                    file.write(json.dumps(row) + "\n")
                if time.monotonic() - self._plotted > _SECONDS_BETWEEN_PLOTS:
                    self._plot()

    def finish(self, tested: Mapping[str, float] = {}) -> None:
        with self._cluster.together(REPORTING):
            if self._rows and tested:
                self._rows[-1] |= {name: _finite(value) for name, value in tested.items()}
                self._rewrite()
            if self._rows:
                self._plot()

    def _rewrite(self) -> None:
        files.write_text(self._path, "".join(json.dumps(row) + "\n" for row in self._rows))

    def _plot(self) -> None:
        best = best_iteration(self._path.parent)
        plot.draw(self._rows, self._title, best, self._path.with_name(PLOT))
        self._plotted = time.monotonic()
