"""The output folder on rank 0: weights files and the last few checkpoints."""

import contextlib
import errno
import json
import math
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx

from sharded_lm.training import display
from sharded_lm.training.folder import (
    BEST,
    BEST_LABEL,
    CHECKPOINTS,
    CONFIG,
    check_writable,
    keep_later_weights,
    saved_checkpoints,
    set_earlier_run_aside,
    unused_name,
    weights_path,
)
from sharded_optim import CheckpointError, ShardedOptimizer
from sharded_optim.integration import Handle, files, size_text

_PREPARING = "preparing the output folder"
_KEEPING = "keeping the best weights"
_PARTIAL_WEIGHTS = ".[0-9]*_adapters.safetensors.partial"


class Output:
    """Every method is for all ranks. Only rank 0 touches the disk."""

    def __init__(self, optimizer: ShardedOptimizer, adapter_file: str | Path, keep: int) -> None:
        self.optimizer, self.handle, self.keep = optimizer, Handle(optimizer), keep
        self.cluster = self.handle.cluster
        self.weights = weights_path(adapter_file)
        self.folder = self.weights.parent
        self.checkpoints = self.folder / CHECKPOINTS
        self._unwritten: list[Callable[[], None]] = []
        # If set, the main weights file has these in the place of the adapters.
        self.merged: Mapping[str, Callable[[Any], dict[str, mx.array]]] | None = None

    def prepare(self) -> None:
        """Clear away what a killed save left, and fail now if the next could not be written."""
        with self.cluster.together(_PREPARING), files.writing(self.folder):
            if self.cluster.rank:
                return
            check_writable(self.folder)
            if self.keep:
                check_writable(self.checkpoints)
            files.check_not_folder(self.weights)
            for file in [files.partial_of(self.weights), *self.folder.glob(_PARTIAL_WEIGHTS)]:
                with files.tidying(file):
                    file.unlink(missing_ok=True)
            for folder in self.checkpoints.glob(".[0-9]*.partial"):
                with files.tidying(folder):
                    files.remove_folder(folder)
            if lack := self._lack(saves=1):
                raise OSError(errno.ENOSPC, f"a save takes {lack}")

    def forecast(self, saves: int) -> None:
        """Only a warning, because the user may free space while the run goes on."""
        with self.cluster.together(_PREPARING):
            if self.cluster.rank == 0 and (lack := self._lack(saves)):
                display.say("note", f"in {self.folder}, this run's saves will take {lack}")

    def start_afresh(self, start: str | None) -> None:
        with self.cluster.together(_PREPARING):
            if self.cluster.rank == 0:
                set_earlier_run_aside(self.weights, start)

    def label_with(self, write_config: Callable[[], None], last: int) -> None:
        """Rank 0 writes the config now or, while the weights beside it are not ours, with ours."""
        with self.cluster.together(_PREPARING):
            if self.cluster.rank == 0:
                keep_later_weights(self.weights, last)
                self._unwritten = [write_config]
                if not self.weights.exists():
                    self._unwritten.pop()()

    def has_checkpoints(self) -> bool:
        return bool(
            self.cluster.share(_PREPARING, self.cluster.rank == 0 and bool(self._saved()))[0]
        )

    def resume(self) -> Any | None:
        """Load the newest whole checkpoint and return its `extra`, or None if there is none."""
        mine = [path.name for path in self._saved()] if self.cluster.rank == 0 else []
        names = self.cluster.share(_PREPARING, mine)[0]
        failures: list[tuple[Path, CheckpointError]] = []
        for folder in (self.checkpoints / name for name in reversed(names)):
            try:
                extra = self.optimizer.load_checkpoint(folder)
            except CheckpointError as error:
                failures.append((folder, error))
                continue
            with self.cluster.together(_PREPARING), files.writing(self.checkpoints):
                for bad, why in failures if self.cluster.rank == 0 else ():
                    # Out of the way, or it would count among the newest that are kept.
                    aside = unused_name(self.checkpoints, f"{bad.name}.unusable")
                    files.publish(bad, aside)
                    display.say("note", f"{why} Moved it to {aside.name}.")
                    display.say("note", f"falling back to the older checkpoint {folder.name}")
            return {} if extra is None else extra
        if failures:
            raise failures[0][1]
        return None

    def save_weights(self, iteration: int | None = None) -> None:
        self._label()
        numbered = [self.folder / f"{iteration:07d}_adapters.safetensors"] if iteration else []
        if self.merged and numbered:
            self.handle.save_weights(numbered)
        self.handle.save_weights([self.weights, *([] if self.merged else numbered)], self.merged)
        display.say("save", (numbered or [self.weights])[0].name)

    def keep_if_best(self, iteration: int, loss: float, digest: str | None) -> None:
        """`best/` loads as the folder itself does. Its label outlives a resume.

        `digest` is rank 0's hash of the validation data, if it has one.
        """
        best, lowest = self.folder / BEST, math.inf
        with self.cluster.together(_KEEPING):
            if self.cluster.rank == 0:
                lowest = self._loss_to_beat(digest)
        if not self.cluster.share(_KEEPING, loss < lowest)[0]:
            return
        self._label()
        with self.cluster.together(_KEEPING), files.writing(best):
            if self.cluster.rank == 0:
                best.mkdir(exist_ok=True)
                (best / BEST_LABEL).unlink(missing_ok=True)
                if (self.folder / CONFIG).exists():
                    files.write_text(best / CONFIG, (self.folder / CONFIG).read_text("utf-8"))
        self.handle.save_weights([best / self.weights.name], self.merged)
        with self.cluster.together(_KEEPING):
            if self.cluster.rank == 0:
                label = {"iteration": iteration, "val_loss": loss, "valid_sha256": digest}
                files.write_text(best / BEST_LABEL, json.dumps(label))
        display.say("save", f"{BEST}/{self.weights.name}")

    def configured_scale(self) -> float | None:
        """The adapters' scale in the folder's `adapter_config.json`."""
        scale = None
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            scale = float(
                json.loads((self.folder / CONFIG).read_bytes())["lora_parameters"]["scale"]
            )
        first: float | None = self.cluster.share(_PREPARING, scale)[0]
        return first

    def save_checkpoint(self, iteration: int, extra: Any) -> None:
        folder = self.checkpoints / f"{iteration:07d}"
        self.optimizer.save_checkpoint(folder, extra)
        with self.cluster.together("removing old checkpoints"), files.writing(self.checkpoints):
            for old in self._saved()[: -self.keep] if self.cluster.rank == 0 else ():
                # Renamed first, so that no half-removed checkpoint is ever in sight.
                hidden = files.partial_of(old)
                with files.tidying(old):
                    files.publish(old, hidden)
                with files.tidying(hidden):
                    files.remove_folder(hidden)
        display.say("save", f"checkpoints/{folder.name}")

    def _loss_to_beat(self, digest: str | None) -> float:
        """Losses on different data cannot be compared, so then `best/` is set aside."""
        try:
            label = json.loads((self.folder / BEST / BEST_LABEL).read_bytes())
            lowest = float(label["val_loss"])
        except (OSError, ValueError, KeyError, TypeError):
            return math.inf
        then = label.get("valid_sha256")
        if digest is None or then == digest:
            return lowest
        aside = unused_name(self.folder, "earlier")
        with files.writing(aside):
            files.publish(self.folder / BEST, aside)
        display.say(
            "note",
            f"the validation data, or how its loss is taken, has changed, so {BEST}/ starts "
            f"anew. The best weights on the old data are in {aside}",
        )
        return math.inf

    def _label(self) -> None:
        with self.cluster.together("writing adapter_config.json"):
            while self._unwritten:
                self._unwritten.pop()()

    def _lack(self, saves: int) -> str | None:
        weights, state = self.handle.file_sizes()
        # One more than are kept, because the oldest goes only once the newest is whole.
        more = min(saves, max(1, self.keep + 1 - len(self._saved()))) if self.keep else 0
        needed, free = (saves + 1) * weights + more * state, shutil.disk_usage(self.folder).free
        return f"{size_text(needed)}, and {size_text(free)} is free" if needed > free else None

    def _saved(self) -> list[Path]:
        return saved_checkpoints(self.folder)
