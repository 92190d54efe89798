"""What a folder that `sharded_lm.fuse` wrote was made from, as its `fused_from.json` records."""

import contextlib
import functools
import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from sharded_lm.inputs.errors import InputError

RECORD = "fused_from.json"


def digest(file: Path) -> str:
    status = file.stat()
    return _digest(file, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@functools.cache
def _digest(file: Path, _version: tuple[int, ...]) -> str:
    with open(file, "rb") as contents:
        return hashlib.file_digest(contents, "sha256").hexdigest()


@dataclass(frozen=True)
class Tune:
    """Trained weights. A run's reports carry the time of day, so they tell it from other runs."""

    name: str
    sha256: str
    first_report: str | None
    last_report: str | None
    # Whether these are a numbered save or the best weights, which stay as their run goes on.
    is_snapshot: bool

    @classmethod
    def of(cls, file: Path) -> Self:
        record = Record.of(file.parent)
        if record and record.has_written(file):  # An export of adapters is the tune it came from.
            return cls(**asdict(record.tunes[-1]))
        reports = _reports(file.parent) or [None]
        is_snapshot = file.parent.name == "best" or file.name[:1].isdigit()
        return cls(file.resolve().parent.name, digest(file), reports[0], reports[-1], is_snapshot)

    def shares_a_run_with(self, other: Self) -> bool:
        if self.sha256 == other.sha256:
            return True
        if self.first_report is None or self.first_report != other.first_report:
            return False
        # Other final weights beside the same reports come from a trainer that writes none.
        return self.is_snapshot or other.is_snapshot or self.last_report != other.last_report


def _reports(folder: Path) -> list[str | None]:
    """A mark for each row of a run's `metrics.jsonl`. Its `best/` is known by the first alone."""
    if folder.name == "best":
        return _reports(folder.parent)[:1]
    marks: list[str | None] = []
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # A kill tears the last.
        for row in map(json.loads, (folder / "metrics.jsonl").read_bytes().splitlines()):
            marks.append(f"iteration {row['iteration']} at {row['time']}, loss {row['loss']}")
    return marks


@dataclass(frozen=True)
class Record:
    """It names no path, since the folder may be published."""

    base: str
    # Of each of the base's weights files.
    base_sha256: list[str]
    # Those that the base held already, and then the one that was added.
    tunes: list[Tune]
    # The SHA-256 of each file that was written into the folder, and of a GGUF file elsewhere.
    files: dict[str, str]
    gguf_sha256: str | None = None

    @classmethod
    def of(cls, folder: Path) -> Self | None:
        try:
            fields = json.loads((folder / RECORD).read_bytes())
            tunes = [Tune(**tune) for tune in fields["tunes"]]
            record = cls(**fields | {"tunes": tunes, "files": dict(fields["files"])})
        except (OSError, ValueError, KeyError, TypeError):
            return None
        return record if tunes else None

    def text(self) -> str:
        return json.dumps(asdict(self), indent=4)

    def has_written(self, file: Path) -> bool:
        """Whether `file` is still as it was written."""
        known = self.files.get(file.name, self.gguf_sha256)
        return known is not None and file.is_file() and digest(file) == known

    def is_from_the_run_of(self, adapters: Path) -> bool:
        """Whether `adapters` are the weights that were fused, or their run has gone on to them."""
        then, now = self.tunes[-1], Tune.of(adapters)
        if then.sha256 == now.sha256:
            return True
        return now.shares_a_run_with(then) and then.last_report in _reports(adapters.parent)


def tunes_in(model: Path) -> list[Tune]:
    """Those that were fused into it. Another program may have written over it since."""
    record, weights = Record.of(model), list(model.glob("model*.safetensors"))
    return record.tunes if record and any(map(record.has_written, weights)) else []


def check_not_fused(model: Path, adapters: Path) -> None:
    """Refuse to apply the file `adapters` to a model that holds them already."""
    if not (record := Record.of(model)):
        return
    tune = Tune.of(adapters)
    # The model's files are read last, and so only before a refusal.
    if any(map(tune.shares_a_run_with, record.tunes)) and tunes_in(model):
        raise InputError(
            f"--model: the run in {adapters.parent} has been fused into {model} already, and would "
            f"count twice; use that model with no adapters, or name its base, {record.base}"
        )
