"""The folder `--save-path`: it gets a whole model, or stays as it was."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from sharded_lm.fusing import side_files
from sharded_lm.fusing.job import Job
from sharded_lm.fusing.shards import INDEX, weights_files
from sharded_lm.inputs import peft
from sharded_lm.inputs.errors import InputError
from sharded_lm.inputs.origin import RECORD, Record
from sharded_lm.inputs.weights import weights_file
from sharded_optim.integration import files

_CONFIGS = ("config.json", peft.CONFIG)


def check_replaceable(job: Job, new: set[str], base_sha256: list[str]) -> None:
    """With no `--overwrite`, the files `new` may replace only what a fuse of this run wrote."""
    folder, adapters = job.folder, weights_file(job.adapter_path)
    holds_a_run = (folder / peft.CONFIG).exists() and not peft.holds_adapters(folder)
    is_the_source = adapters.name == peft.WEIGHTS and folder == adapters.parent.resolve()
    # Only mlx-lm passes over adapters that lie beside a model.
    if (holds_a_run and job.format != "mlx") or is_the_source:
        raise InputError(f"--save-path: {folder} holds a run's adapters; use a new folder")
    if job.in_place and job.format == "peft":
        raise InputError(f"--save-path: {folder} holds the adapters' base; use a new folder")
    if job.overwrite:
        return
    if job.in_place:
        raise InputError(
            f"--save-path: {folder} is the base itself, which would be lost; use a new folder, or "
            "add --overwrite"
        )
    paths = [folder / name for name in sorted(_leaving(folder, new))]
    if job.export_gguf and os.path.lexists(job.gguf_file):
        paths.append(job.gguf_file)
    record = Record.of(folder)
    if record and (peft.WEIGHTS in record.files) != (job.format == "peft"):
        record = None  # Adapters are no replacement for a whole model, nor the other way round.
    if record and record.base_sha256 == base_sha256 and record.is_from_the_run_of(adapters):
        paths = [path for path in paths if path.name != RECORD and not _is_own(path, record)]
    elif _holds_a_model(folder):
        raise InputError(
            f"--save-path: {folder} holds the weights of another model or tune; use a new folder, "
            "or add --overwrite"
        )
    if paths:
        raise InputError(
            f"--save-path: {paths[0]} would be overwritten, and no fuse of this run wrote it as it "
            "is; move it, use a new folder, or add --overwrite"
        )


def _is_own(path: Path, record: Record) -> bool:
    return all(map(record.has_written, contents(path) if path.is_dir() else [path]))


def contents(folder: Path) -> list[Path]:
    """On exFAT, macOS keeps the attributes of `x` in a file `._x`, which it moves with `x`."""
    found = sorted(folder.rglob("*"))
    return [path for path in found if path.is_file() and not path.name.startswith("._")]


def _holds_a_model(folder: Path) -> bool:
    return bool(weights_files(folder)) or (folder / peft.WEIGHTS).exists()


def _leaving(folder: Path, new: set[str]) -> set[str]:
    """The names that make way for `new`. Loaders would mix an earlier model's files with ours."""
    names = new | {RECORD}
    if _holds_a_model(folder):
        names |= {"config.json", "hf_quant_config.json", INDEX}
        patterns = ("model*.safetensors", *side_files.PATTERNS)
        names |= {path.name for pattern in patterns for path in folder.glob(pattern)}
    if peft.holds_adapters(folder):
        names |= {peft.CONFIG, peft.WEIGHTS}
    if record := Record.of(folder):
        # It would go on answering as the earlier tune.
        names |= {path.name for path in folder.glob("*.gguf") if record.has_written(path)}
    return {name for name in names if os.path.lexists(folder / name) and name[:2] != "._"}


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
    for path in contents(draft):
        with open(path, "rb") as file:
            files.flush_to_disk(file.fileno())
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        files.publish(draft, folder)
        return
    new = names_in(draft)
    _exchange(folder, _leaving(folder, new), draft, new)


def names_in(draft: Path) -> set[str]:
    return {path.relative_to(draft).parts[0] for path in contents(draft)}


def _exchange(folder: Path, old: set[str], draft: Path, new: set[str]) -> None:
    """The config leaves first and arrives last, so even a kill leaves no mixture that loads."""
    aside = Path(tempfile.mkdtemp(prefix="fuse-replaced-", dir=folder))
    leaving = sorted(old, key=lambda name: name not in _CONFIGS)
    arriving = sorted(new, key=lambda name: name in _CONFIGS)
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
