"""The folder `--save-path`: it gets a whole model, or stays as it was."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import mlx.core as mx
from mlx.nn import Module
from mlx.utils import tree_flatten
from mlx_lm import utils

from sharded_lm.fusing.shards import INDEX, stored_weights, weights_files
from sharded_lm.inputs.errors import InputError
from sharded_optim.integration import files

_CONFIG = "config.json"


def check_replaceable(folder: Path, load_base: Callable[[], Module]) -> None:
    """A model in `folder` may be replaced only if it is the base, or was fused from it.

    Such a model has a matrix in common with the base, as it is or dequantized. Vectors prove
    nothing, since many start as ones.
    """
    if not weights_files(folder):
        return
    for dequantized in (False, True):
        try:
            theirs = stored_weights(folder)
        except (RuntimeError, ValueError):
            break
        base = utils.dequantize_model(load_base()) if dequantized else load_base()
        ours = dict(tree_flatten(base.parameters()))
        del base  # It would keep each matrix that is compared.
        for name in [name for name in ours if name in theirs and ours[name].ndim > 1]:
            if mx.array_equal(ours.pop(name), theirs.pop(name)):
                return
    raise InputError(
        f"--save-path: {folder} holds the weights of another model; use a new folder, or remove it"
    )


@contextlib.contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """An empty folder on the disk of `folder`, which is removed afterwards."""
    home = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not home.is_dir():
        raise InputError(f"--save-path: {home} is not a folder; choose another path")
    try:
        # Not hidden, so that the user sees what a killed command has left.
        scratch = tempfile.TemporaryDirectory(prefix="fuse-unfinished-", dir=home)
    except OSError as error:
        raise InputError(
            f"--save-path: cannot write in {home} ({error.strerror}); choose another folder"
        ) from None
    with scratch:
        # One level down, since only its owner may read a temporary folder.
        draft = Path(scratch.name, "model")
        draft.mkdir()
        yield draft


def publish(draft: Path, folder: Path) -> None:
    """Move the files of `draft` into `folder`, in the place of any model there."""
    for path in filter(Path.is_file, draft.rglob("*")):
        with open(path, "rb") as file:
            files.flush_to_disk(file.fileno())
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        files.publish(draft, folder)
        return
    # On exFAT, macOS keeps the attributes of `x` in a file `._x`, which it moves with `x`.
    new = {path.name for path in draft.iterdir() if not path.name.startswith("._")}
    old = {name for name in new if os.path.lexists(folder / name)}
    if old and not weights_files(folder):
        raise InputError(
            f"--save-path: {folder} holds {min(old)}, which would be overwritten; use a new folder"
        )
    # mlx-lm would load the earlier model's other files as well, over ours.
    old |= {path.name for path in [*weights_files(folder), *folder.glob(INDEX)]}
    _exchange(folder, old, draft, new)


def _exchange(folder: Path, old: set[str], draft: Path, new: set[str]) -> None:
    """The config leaves first and arrives last, so even a kill leaves no mixture that loads."""
    aside = Path(tempfile.mkdtemp(prefix="fuse-replaced-", dir=folder))
    leaving = sorted(old, key=lambda name: name != _CONFIG)
    arriving = sorted(new, key=lambda name: name == _CONFIG)
    moves = [(folder / name, aside / name) for name in leaving]
    moves += [(draft / name, folder / name) for name in arriving]
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            files.publish(source, target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                os.replace(target, source)
        aside.rmdir()
        raise
    shutil.rmtree(aside, ignore_errors=True)
