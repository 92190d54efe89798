"""What we know of mlx-lm's data sets, and of the order in which its trainer draws their rows."""

import hashlib
import json
from collections import deque
from itertools import islice
from typing import Any

import numpy as np
from mlx_lm.tuner import trainer
from mlx_lm.tuner.datasets import CacheDataset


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


class _Watched(CacheDataset):
    """Sorts as `rows` do, and notes which of them are drawn."""

    def __init__(self, rows: Any) -> None:
        super().__init__(rows)
        self.drawn: set[int] = set()

    def __getitem__(self, index: int) -> Any:
        self.drawn.add(index)
        return [0], 0


def rows_drawn(args: Any, *splits: Any) -> list[set[int]]:
    """The rows of the train, valid and test sets that the run will read. It draws none for good."""
    train, valid, test = watched = list(map(_Watched, splits))

    def evaluate(rows: _Watched, count: int) -> None:
        batches = trainer.iterate_batches(rows, args.batch_size, 2)
        deque(islice(batches, None if count == -1 else max(count, 0)), maxlen=0)

    state = np.random.get_state()
    if args.train:
        batches = trainer.iterate_batches(train, args.batch_size, 2, loop=True)
        for step, _ in zip(range(1, args.iters + 1), batches):
            if len(valid) and (step in (1, args.iters) or step % args.steps_per_eval == 0):
                evaluate(valid, args.val_batches)
    if args.test:
        evaluate(test, args.test_batches)
    np.random.set_state(state)
    return [rows.drawn for rows in watched]
