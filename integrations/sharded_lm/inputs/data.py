"""Training data in two phases: `read` checks it before the model loads, `datasets` tokenizes it."""

import copy
import importlib.util
import math
import os
import re
from array import array
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from mlx_lm.tuner.datasets import create_dataset, load_dataset

from sharded_lm.compat.datasets import digest_of
from sharded_lm.inputs.errors import InputError, nearest, printable, quote
from sharded_lm.inputs.formats import PAIR_FIELDS, Format
from sharded_lm.inputs.jsonl import Row, read_rows
from sharded_optim.integration import warn

SPLITS = ("train", "valid", "test")


@dataclass(frozen=True)
class Source:
    """Where a split's rows came from, so that a message can point to one."""

    path: Path
    form: Format
    # By the row's index, its line in the file.
    lines: "array[int]" = field(default_factory=lambda: array("Q"))
    # The indices of the rows that a chat template may well fail on.
    odd: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Records:
    """The rows of each split. A split with no file, or that the run does not use, has none."""

    train: list[Row] = field(default_factory=list)
    valid: list[Row] = field(default_factory=list)
    test: list[Row] = field(default_factory=list)
    sources: dict[str, Source] = field(default_factory=dict)

    def digest(self) -> dict[str, str]:
        return {split: str(digest_of(getattr(self, split))) for split in SPLITS}


def read(args: SimpleNamespace) -> Records | None:
    """The checked rows of a local folder, or None for a Hugging Face dataset."""
    if getattr(args, "hf_dataset", None) or _is_hub_name(args.data):
        _check_hub_options(args)
        return None
    folder = Path(args.data)
    if not os.path.isdir(folder):
        raise InputError(
            f"--data: {args.data} is a file; name the folder that holds train.jsonl"
            if os.path.exists(folder)
            else f"--data: there is no folder {os.path.abspath(folder)}; check the path, or name a "
            "Hugging Face dataset as owner/name or under 'hf_dataset'"
        )
    records, problems = Records(), []
    for split in (split for split in SPLITS if (args.test if split == "test" else args.train)):
        try:
            _read_split(folder, split, args, records)
        except InputError as error:
            problems += error.problems
    if problems:
        raise InputError(*problems)
    return records


def datasets(
    args: SimpleNamespace, records: Records | None, tokenizer: Any
) -> tuple[Any, Any, Any]:
    """mlx-lm's train, valid and test sets, from what `read` returned. A missing one is `[]`."""
    if args.objective == "dpo":
        args = _reading_pairs(args)
    if records is None:
        try:
            train, valid, test = load_dataset(copy.deepcopy(args), tokenizer)  # It edits its args.
        except (ValueError, OSError) as error:
            raise InputError(
                f"cannot load the Hugging Face dataset ({' '.join(str(error).split())}); "
                "check its name, splits and fields, and for preference rows set objective: dpo"
            ) from error
        return train, valid, test
    train, valid, test = (
        create_dataset(rows, tokenizer, args) if rows else []
        for rows in (records.train, records.valid, records.test)
    )
    return train, valid, test


def _reading_pairs(args: SimpleNamespace) -> SimpleNamespace:
    """mlx-lm knows no such rows, and only holds them for us. It takes any two fields for that."""
    fields = dict(zip(("prompt_feature", "completion_feature"), PAIR_FIELDS))
    args = SimpleNamespace(**vars(args) | fields)
    if entries := getattr(args, "hf_dataset", None):
        entries = entries if isinstance(entries, list) else [entries]
        args.hf_dataset = [entry | fields for entry in entries]
    return args


def rows_in_epochs(epochs: float, rows: int) -> int:
    return max(1, math.ceil(round(epochs * rows, 6)))


def iters_for(args: SimpleNamespace, rows: int) -> int:
    """`epochs` as iterations, rounded up to a whole update."""
    if args.zero_stage == 0:  # mlx-lm never draws the rows that do not fill a batch.
        rows -= rows % args.batch_size
    accumulation: int = args.grad_accumulation_steps
    updates = rows_in_epochs(args.epochs, rows) / (args.batch_size * accumulation)
    return math.ceil(float(updates)) * accumulation


def _is_hub_name(data: str) -> bool:
    """Whether `data` is a dataset's name, with nothing to suggest a mistyped path."""
    match = re.fullmatch(r"(\w[\w.-]*)(/\w[\w.-]*)?", data)
    if not match or os.path.exists(match[1]) or data.endswith((".jsonl", ".json")):
        return False
    return bool(match[2] or importlib.util.find_spec("datasets"))


def _check_hub_options(args: SimpleNamespace) -> None:
    entries = getattr(args, "hf_dataset", None) or []
    entries = entries if isinstance(entries, list) else [entries]
    for entry in entries:
        if args.test and "test_split" not in entry:
            raise InputError(
                f"hf_dataset {entry['path']} has no 'test_split'; add it or drop --test"
            )
    if (args.train or args.test) and importlib.util.find_spec("datasets") is None:
        name = entries[0]["path"] if entries else args.data
        raise InputError(
            f"{name} is taken for a Hugging Face dataset, which needs 'pip install datasets'; "
            "for local files, give --data a folder that exists"
        )


def _no_rows(path: Path, split: str) -> str:
    if not os.access(path.parent, os.R_OK | os.X_OK):
        return f"{path.parent}: cannot be read; check its permissions"
    if path.exists():
        return f"{path}: the file has no rows; add some or drop --{split}"
    others = (other.name for other in path.parent.iterdir() if other.name.lower().startswith(split))
    match = nearest(path.name, others)
    return f"{path}: no such file; " + (f"rename {match}" if match else f"add it or drop --{split}")


def _read_split(folder: Path, split: str, args: SimpleNamespace, records: Records) -> None:
    path, rows = folder / f"{split}.jsonl", getattr(records, split)
    # A Mac's disk ignores letter case, so any other does here too.
    spellings = [] if os.path.lexists(path) else list(folder.glob("*"))
    if len(found := [other for other in spellings if other.name.lower() == path.name]) > 1:
        raise InputError(f"{folder} has both {found[0].name} and {found[1].name}; remove one")
    path, form = [*found, path][0], None
    for number, row in read_rows(path) if os.path.lexists(path) else ():
        if form is None:
            try:
                form = Format(row, args)
            except InputError as error:
                raise InputError(f"{path}:{number}: {error}") from None
            records.sources[split] = Source(path, form)
        row, source = form.tidy(row), records.sources[split]
        roles_were_known = form.unknown_role is None
        if form.is_odd(row) or not rows:
            source.odd.append(len(rows))
        if roles_were_known and form.unknown_role is not None:
            warn(
                f"{printable(str(path))}:{number} has the role {quote(form.unknown_role)}. It is "
                "left as written, and is not taken for a reply. The usual roles are system, "
                "user, assistant and tool."
            )
        source.lines.append(number)
        rows.append(row)
    if not rows and split != "valid":  # mlx-lm trains without validation.
        raise InputError(_no_rows(path, split))
    draws = args.test_batches if split == "test" else args.epochs or args.iters > 0
    in_use = draws and (split != "valid" or args.val_batches)
    if args.zero_stage == 0 and in_use and 0 < len(rows) < args.batch_size:
        raise InputError(
            f"{path}: at stage 0 a batch needs {args.batch_size} rows and the file has "
            f"{len(rows)}; add rows or lower batch_size"
        )
