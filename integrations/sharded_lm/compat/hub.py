"""Fetching a model's small files from the Hub, or finding them in mlx-lm's download of it."""

from pathlib import Path

from huggingface_hub import errors
from mlx_lm import utils

from sharded_lm.compat.reuse import upstream_changed

# Only what mlx-lm fetches too. With no network, a download that lacks any file that is asked for
# counts as cut short, and repositories hold others, such as `original/tokenizer.model`.
_SMALL_FILES = [
    *("*.json", "*.py", "*.tiktoken", "*.txt", "*.jinja"),
    *("tokenizer.model", "tiktoken.model"),
]
# The Hub's client lets its HTTP library's errors through, and they are no `OSError`.
NetworkError: type[Exception] = errors.HTTPError  # type: ignore[attr-defined]


def folder_of(model: str) -> Path:
    """The model's folder. From the Hub, only its small files are fetched."""
    if not hasattr(utils, "_download"):
        raise upstream_changed("utils has no `_download`")
    return Path(utils._download(model, allow_patterns=_SMALL_FILES))
