"""The output folder on rank 0: weights files and the last few checkpoints."""

import contextlib
import errno
import itertools
import json
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.nn import Module

from sharded_lm.compat.adapters import adapter_config
from sharded_lm.training import display
from sharded_optim import CheckpointError, ShardedOptimizer
from sharded_optim.integration import Handle, files, size_text, warn

_PREPARING = "preparing the output folder"
_PARTIAL_WEIGHTS = ".[0-9]*_adapters.safetensors.partial"


def check_writable(folder: Path) -> None:
    with files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"0")


def write_adapter_config(model: Module, adapter_file: str | Path) -> None:
    """This rank alone: what mlx-lm needs to load the weights. Other keys in the file are kept."""
    path, config = Path(adapter_file).with_name("adapter_config.json"), adapter_config(model)
    if config is None:
        warn(
            "mlx-lm cannot describe these adapters, so no adapter_config.json is written. Load the "
            "weights with load_weights(file, strict=False) into a model that is set up as this one."
        )
        return
    with contextlib.suppress(OSError, ValueError, TypeError):
        config = json.loads(path.read_bytes()) | config
    check_writable(path.parent)
    files.write_text(path, json.dumps(config, indent=4, sort_keys=True))


def _set_aside(path: Path, why: str) -> Path:
    names = (path.with_name(f"{path.name}.{why}-{n}") for n in itertools.count(1))
    aside = next(name for name in names if not name.exists())
    files.publish(path, aside)
    return aside


class Output:
    """Every method is for all ranks. Only rank 0 touches the disk."""

    def __init__(self, optimizer: ShardedOptimizer, adapter_file: str | Path, keep: int) -> None:
        self.optimizer, self.handle, self.keep = optimizer, Handle(optimizer), keep
        self.cluster = self.handle.cluster
        self.weights = Path(f"{str(adapter_file).removesuffix('.safetensors')}.safetensors")
        self.folder = self.weights.parent
        self.checkpoints = self.folder / "checkpoints"
        # If set, the main weights file has these in the place of the adapters.
        self.merged: Mapping[str, Callable[[], dict[str, mx.array]]] | None = None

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
                file.unlink(missing_ok=True)
            for folder in self.checkpoints.glob(".[0-9]*.partial"):
                shutil.rmtree(folder)
            if lack := self._lack(saves=1):
                raise OSError(errno.ENOSPC, f"a save takes {lack}")

    def forecast(self, saves: int) -> None:
        """Only a warning, because the user may free space while the run goes on."""
        with self.cluster.together(_PREPARING):
            if self.cluster.rank == 0 and (lack := self._lack(saves)):
                display.say("note", f"in {self.folder}, this run's saves will take {lack}")

    def start_afresh(self) -> None:
        with self.cluster.together(_PREPARING), files.writing(self.checkpoints):
            if self.cluster.rank == 0 and self._saved():
                aside = _set_aside(self.checkpoints, "earlier")
                display.say("note", f"moved an earlier run's checkpoints to {aside}")
                display.say("note", "to continue that run, move them back and pass --resume")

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
                    aside = _set_aside(bad, "unusable")
                    display.say("note", f"{why} Moved it to {aside.name}.")
                    display.say("note", f"falling back to the older checkpoint {folder.name}")
            return {} if extra is None else extra
        if failures:
            raise failures[0][1]
        return None

    def save_weights(self, iteration: int | None = None) -> None:
        numbered = [self.folder / f"{iteration:07d}_adapters.safetensors"] if iteration else []
        if self.merged and numbered:
            self.handle.save_weights(numbered)
        self.handle.save_weights([self.weights, *([] if self.merged else numbered)], self.merged)
        display.say("save", (numbered or [self.weights])[0].name)

    def save_checkpoint(self, iteration: int, extra: Any) -> None:
        folder = self.checkpoints / f"{iteration:07d}"
        self.optimizer.save_checkpoint(folder, extra)
        with self.cluster.together("removing old checkpoints"), files.writing(self.checkpoints):
            for old in self._saved()[: -self.keep] if self.cluster.rank == 0 else ():
                # Renamed first, so that no half-removed checkpoint is ever in sight.
                files.publish(old, files.partial_of(old))
                shutil.rmtree(files.partial_of(old))
        display.say("save", f"checkpoints/{folder.name}")

    def _lack(self, saves: int) -> str | None:
        weights, state = self.handle.file_sizes()
        # One more than are kept, because the oldest goes only once the newest is whole.
        more = min(saves, max(1, self.keep + 1 - len(self._saved()))) if self.keep else 0
        needed, free = (saves + 1) * weights + more * state, shutil.disk_usage(self.folder).free
        return f"{size_text(needed)}, and {size_text(free)} is free" if needed > free else None

    def _saved(self) -> list[Path]:
        found = (
            path for path in self.checkpoints.glob("*") if path.name.isdecimal() and path.is_dir()
        )
        return sorted(found, key=lambda path: int(path.name))
