"""What we know of mlx-lm's data sets."""

import hashlib
import json
from typing import Any

from mlx_lm.tuner.datasets import (
    CacheDataset,
    ChatDataset,
    CompletionsDataset,
    ConcatenatedDataset,
)


def digest_of(dataset: Any, *settings: Any) -> str | None:
    """A hash of the rows in order and how they are read, however their file spelt them.

    None for an unknown kind of data set.
    """
    while type(dataset).__module__ == CacheDataset.__module__:
        settings += tuple(v for v in vars(dataset).values() if isinstance(v, str | bool))
        dataset = dataset._data
    if hasattr(dataset, "_fingerprint"):  # Hugging Face's own hash.
        dataset = [dataset._fingerprint]
    if not isinstance(dataset, list | tuple):
        return None
    digest = hashlib.sha256(repr(settings).encode())
    encoder = json.JSONEncoder(sort_keys=True, default=lambda array: array.tolist())
    try:
        for row in dataset:
            digest.update(encoder.encode(row).encode())
    except (AttributeError, TypeError):
        return None
    return digest.hexdigest()


def row_and_fields(dataset: Any, index: int) -> tuple[dict[str, Any], str, list[str]]:
    """A row as its file has it, the name of its format, and the fields that this reads."""
    row = dataset[index]
    if isinstance(dataset, ConcatenatedDataset):
        dataset = dataset._data[row["_dataset"]]
    if isinstance(dataset, CompletionsDataset):
        return row, "completions", [dataset.prompt_key, dataset.completion_key]
    if isinstance(dataset, ChatDataset):
        return row, "chat", [dataset.chat_key]
    return row, "text", [dataset.text_key]
