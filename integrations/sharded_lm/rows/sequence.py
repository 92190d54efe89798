"""Tokens that the model reads in one go, and which of them it is to learn."""

from collections.abc import Sequence as Items
from dataclasses import dataclass

import numpy as np


class BadRow(Exception):
    """A row cannot be trained as it stands. Whoever knows its line adds that to the message."""


@dataclass(frozen=True)
class Sequence:
    tokens: np.ndarray
    # For each token, whether it is a target. Nothing predicts the first, so that never is.
    is_target: np.ndarray
    # -1 for the rejected side of a pair.
    sign: int = 1

    @classmethod
    def of(cls, tokens: Items[int], is_target: Items[bool] | np.ndarray) -> "Sequence":
        marks = np.array(is_target, dtype=bool)
        marks[:1] = False
        return cls(np.array(tokens, dtype=np.int32), marks)

    @classmethod
    def after(cls, tokens: Items[int], masked: int) -> "Sequence":
        """As mlx-lm's data sets give a row: all but the first few tokens are targets."""
        return cls.of(tokens, np.arange(len(tokens)) >= masked)

    def __len__(self) -> int:
        return len(self.tokens)

    def first(self, count: int) -> "Sequence":
        """For timing: as many tokens, with the same share of targets."""
        places = np.linspace(0, len(self) - 1, min(count, len(self))).astype(int)
        return Sequence(self.tokens[:count], self.is_target[places], self.sign)

    @property
    def targets(self) -> int:
        return int(self.is_target.sum())


# Sequences that must be in one micro-batch, because a loss compares them.
Bundle = tuple[Sequence, ...]


@dataclass(frozen=True)
class Row:
    """What one row of the data trains. Each of its sequences ends in a target."""

    sequences: tuple[Sequence, ...]
    # Its tokens before `max_seq_length` cut it, as far as they were made.
    length: int
    # Whether it has replies that `train_on` leaves out, and whether one that is trained is empty.
    hides_replies: bool = False
    has_empty_reply: bool = False

    @classmethod
    def cut(cls, sequences: Items[Sequence], limit: int, **facts: bool) -> "Row":
        """With at most `limit` tokens in a sequence. What follows its last target has no effect."""
        kept = []
        for sequence in sequences:
            (targets,) = sequence.is_target[:limit].nonzero()
            if targets.size:
                end = targets[-1] + 1
                kept.append(Sequence(sequence.tokens[:end].copy(), sequence.is_target[:end].copy()))
        return cls(tuple(kept), max(map(len, sequences), default=0), **facts)
