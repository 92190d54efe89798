"""What we know of mlx-lm's data sets."""

import hashlib
import json
from typing import Any

from mlx_lm.tuner.datasets import CacheDataset


def digest_of(dataset: Any, *settings: Any) -> str | None:
    """A hash of the rows in order and how they are read, however their file spelt them.

    None for an unknown kind of data set.
    """
    if isinstance(dataset, CachedRows):
        dataset = dataset._data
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


class CachedRows(CacheDataset):
    """A `CacheDataset` whose subclass tokenizes. The trainer sorts it as it does any other."""

    _proc_data: list[Any]

    def __getitem__(self, index: int) -> Any:
        if self._proc_data[index] is None:
            self._proc_data[index] = self.tokenize(index)
        return self._proc_data[index]

    def tokenize(self, index: int) -> tuple[Any, int]:
        """The row's tokens, and how many of them are masked."""
        raise NotImplementedError


class WatchedTokenizer:
    """Stands for the tokenizer in mlx-lm's data sets, and remembers its last two chats.

    Under `mask_prompt` mlx-lm renders the whole chat and then its prompt, and tells only the
    prompt's length. With both at hand we can check the mask without tokenizing again.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._messages: list[Any] = [[], []]
        self.prompt_tokens: list[int] = []
        # Text rows need these for every row, and `__getattr__` is slow.
        self.encode, self.eos_token_id = tokenizer.encode, tokenizer.eos_token_id

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def apply_chat_template(self, messages: Any, **options: Any) -> list[int]:
        self._messages = [self._messages[1], messages]
        tokens: list[int] = self._tokenizer.apply_chat_template(messages, **options)
        self.prompt_tokens = tokens
        return tokens

    @property
    def whole_chat(self) -> Any:
        """The messages of the masked row that was tokenized last."""
        return self._messages[0]
