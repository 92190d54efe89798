"""Training data in two phases: `read` checks it before the model loads, `datasets` tokenizes it."""

import copy
import hashlib
import importlib.util
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from mlx_lm.tuner.datasets import create_dataset, load_dataset

from sharded_lm.inputs.errors import InputError, nearest, quote
from sharded_lm.inputs.jsonl import Row, read_rows

SPLITS = ("train", "valid", "test")

# mlx-lm's formats, in the order that it tries them: the option that renames each field, and the
# field's usual name.
_FORMATS = {
    "completions": {"prompt_feature": "prompt", "completion_feature": "completion"},
    "chat": {"chat_feature": "messages"},
    "text": {"text_feature": "text"},
}


@dataclass(frozen=True)
class Records:
    """The rows of each split. A split with no file has none."""

    train: list[Row]
    valid: list[Row]
    test: list[Row]

    def digest(self) -> dict[str, str]:
        """A SHA-256 for each split, of its rows in order, however the file spelt them."""
        encoder = json.JSONEncoder(sort_keys=True)
        digests = {}
        for split in SPLITS:
            digest = hashlib.sha256()
            for row in getattr(self, split):
                digest.update(encoder.encode(row).encode())
            digests[split] = digest.hexdigest()
        return digests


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

    needed = {"train": args.train, "valid": args.train and args.val_batches, "test": args.test}
    splits = {}
    for split in SPLITS:
        path = folder / f"{split}.jsonl"
        rows = splits[split] = _read_split(path, args) if os.path.lexists(path) else []
        if needed[split] and not rows and split != "valid":  # mlx-lm trains without validation.
            raise InputError(_no_rows(path, split))
        if needed[split] and 0 < len(rows) < args.batch_size:
            raise InputError(
                f"{path}: a batch needs {args.batch_size} rows and the file has {len(rows)}; "
                "add rows or lower batch_size"
            )
    return Records(**splits)


def datasets(
    args: SimpleNamespace, records: Records | None, tokenizer: Any
) -> tuple[Any, Any, Any]:
    """mlx-lm's train, valid and test sets, from what `read` returned. A missing one is `[]`."""
    if records is None:
        try:
            train, valid, test = load_dataset(copy.deepcopy(args), tokenizer)  # It edits its args.
        except (ValueError, OSError) as error:
            raise InputError(
                f"cannot load the Hugging Face dataset ({' '.join(str(error).split())}); "
                "check its name, splits and fields"
            ) from error
        return train, valid, test
    train, valid, test = (
        create_dataset(rows, tokenizer, args) if rows else []
        for rows in (records.train, records.valid, records.test)
    )
    return train, valid, test


def _is_hub_name(data: str) -> bool:
    """Whether `data` is "owner/name", with nothing to suggest a mistyped path."""
    match = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", data)
    return bool(match and not os.path.exists(match[1]) and not data.endswith((".jsonl", ".json")))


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


def _read_split(path: Path, args: SimpleNamespace) -> list[Row]:
    rows: list[Row] = []
    for number, row in read_rows(path):
        try:
            if not rows:  # As in mlx-lm, the first row sets the file's format.
                kind, fields = _format(row, args)
            _check_row(row, kind, fields, args.mask_prompt)
        except InputError as error:
            raise InputError(f"{path}:{number}: {error}") from None
        rows.append(row)
    return rows


def _format(row: Row, args: SimpleNamespace) -> tuple[str, list[str]]:
    wanted = []
    for kind, features in _FORMATS.items():
        fields = [getattr(args, option, usual) for option, usual in features.items()]
        if all(field in row for field in fields):
            return kind, fields
        wanted.append(" and ".join(map(repr, fields)))
    raise InputError(
        f"expected the fields {', or '.join(wanted)}, found {_fields(row)}; rename them, or set "
        "prompt_feature, completion_feature, chat_feature or text_feature in the config"
    )


def _fields(row: Row) -> str:
    return ", ".join(map(quote, list(row)[:8])) or "none"


def _check_row(row: Row, kind: str, fields: list[str], mask_prompt: bool) -> None:
    for field in fields:
        if field not in row:
            raise InputError(
                f"the field {field!r} is missing (found {_fields(row)}); "
                "give every row the format of the first"
            )
    if kind == "text" and mask_prompt:
        raise InputError(
            "text rows have no prompt to mask; drop mask_prompt, or use prompt and completion rows"
        )
    if kind != "text" and not isinstance(row.get("tools"), list | None):
        raise InputError("'tools' is not a list; write it as [{...}, ...]")
    if kind == "chat":
        _check_messages(row[fields[0]], fields[0], mask_prompt)
        return
    for field in fields:
        if not isinstance(row[field], str):
            raise InputError(f"{field!r} is not a string; write it as text in double quotes")
    if not any(row[field].strip() for field in fields):
        raise InputError("the row's text is empty; fill it in or remove the row")


def _check_messages(messages: Any, field: str, mask_prompt: bool) -> None:
    shape = '{"role": "user", "content": "..."}'
    if not isinstance(messages, list) or not messages:
        raise InputError(f"{field!r} is not a list of messages; write it as [{shape}, ...]")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise InputError(f"message {number} has no 'role'; write it as {shape}")
        content = message.get("content")
        if not isinstance(content, str | list) and not (
            content is None and message.get("tool_calls")
        ):
            raise InputError(f"message {number} has no text as its 'content'; write it as {shape}")
    if not any(str(m.get("content") or m.get("tool_calls") or "").strip() for m in messages):
        raise InputError("every message is empty; fill them in or remove the row")
    if mask_prompt and len(messages) == 1:
        raise InputError("one message has no prompt to mask; add a reply or drop mask_prompt")
