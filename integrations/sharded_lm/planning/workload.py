"""The updates that a plan is made for: some usual ones, and the heaviest that the run will draw."""

import contextlib
import json
import math
import statistics
from collections.abc import Callable
from collections.abc import Sequence as Items
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
from mlx_lm import lora, utils

from sharded_lm.compat.reuse import varied
from sharded_lm.inputs import data
from sharded_lm.inputs.errors import InputError
from sharded_lm.objectives.choose import objective_of
from sharded_lm.planning.outline import Outline
from sharded_lm.rows.order import Order
from sharded_lm.rows.sequence import Bundle, Row, Sequence
from sharded_lm.rows.split import load_splits

_USUAL_ROWS, _HEAVY_UPDATES, _MOST_LONG_ROWS = 200, 2, 300
# A longer run is taken to have no heavier update than its start has.
_MOST_PLACES = 200_000
# For English, with today's tokenizers.
_BYTES_A_TOKEN = 4

Update = list[Bundle]


@dataclass(frozen=True, eq=False)
class Workload:
    usual: list[Update]
    heavy: list[Update]
    # The tokens of the longest sequence, and of some usual rows before `max_seq_length` cut them.
    longest: int
    lengths: Items[int] = ()
    # The numbers of rows. With no data they are 0.
    training: int = 0
    validation: int = 0
    drawn: int = 0
    # Whether the tokens were guessed from the bytes, for want of a tokenizer.
    is_guessed: bool = False

    @classmethod
    def of_length(cls, args: SimpleNamespace, tokens: int) -> "Workload":
        """Every row has so many tokens, and none starts as another does."""
        rows = (
            _made_up(args, n, tokens) for n in range(args.batch_size * args.grad_accumulation_steps)
        )
        update = [bundle for row in rows for bundle in objective_of(args).bundles(row)]
        return cls([update], [update], tokens)

    @classmethod
    def of(cls, args: SimpleNamespace, outline: Outline) -> "Workload":
        if args.data == lora.CONFIG_DEFAULTS["data"] and not getattr(args, "hf_dataset", None):
            return cls.of_length(args, args.max_seq_length)
        read, sizes, validation, is_guessed = _reader(varied(args, train=True, test=False), outline)
        size = args.batch_size * args.grad_accumulation_steps
        drawn = (
            data.rows_in_epochs(args.epochs, len(sizes))
            if args.epochs
            else args.iters * args.batch_size
        )
        order = np.array(Order(args.seed, len(sizes)).rows(0, max(1, min(drawn, _MOST_PLACES))))
        updates = np.split(order, range(size, len(order), size))
        objective = objective_of(args)

        def update_of(rows: np.ndarray) -> Update:
            return [bundle for row in rows.tolist() for bundle in objective.bundles(read(row))]

        usual = updates[: max(2, _USUAL_ROWS // size)]
        longest_row = _longest_row(read, sizes, np.concatenate(usual), np.unique(order), args)
        heavy = sorted(updates, key=lambda rows: -sizes[rows].sum())[:_HEAVY_UPDATES]
        heavy.append(next(rows for rows in updates if longest_row in rows))
        found = [list(filter(None, map(update_of, some))) for some in (usual, [*heavy, *usual])]
        if not found[0]:
            found = [cls.of_length(args, 2).usual] * 2
        longest = max(len(s) for update in found[1] for bundle in update for s in bundle)
        lengths = [read(row).length for row in np.concatenate(usual).tolist()]
        return cls(found[0], found[1], longest, lengths, len(sizes), validation, drawn, is_guessed)

    @property
    def tokens_a_row(self) -> float:
        """The mean, over all the sequences of a row."""
        tokens = sum(len(s) for update in self.usual for bundle in update for s in bundle)
        return tokens / max(1, len(self.lengths))

    def share_within(self, tokens: int) -> float | None:
        if not self.lengths:
            return None
        if tokens >= max(self.longest, *self.lengths):
            return 1.0
        return sum(length <= tokens for length in self.lengths) / (len(self.lengths) + 1)


def _made_up(args: SimpleNamespace, number: int, tokens: int) -> Row:
    sequence = Sequence.after([number + 1] * tokens, 0)
    other = [replace(Sequence.after([0] * tokens, 0), sign=-1)] if args.objective == "dpo" else []
    return Row((sequence, *other), tokens)


def _reader(
    args: SimpleNamespace, outline: Outline
) -> tuple[Callable[[int], Row], np.ndarray, int, bool]:
    """For the training rows: what reads one, and their bytes. Then the validation rows' number."""
    records = data.read(args)
    has_tokenizer = any(any(outline.folder.glob(name)) for name in ("tokenizer*", "vocab*"))
    if not has_tokenizer:
        training, validation, _ = data.datasets(args, records, tokenizer=None)
    else:
        trust = {"trust_remote_code": args.trust_remote_code}
        tokenizer = utils.load_tokenizer(outline.folder, trust, outline.config.get("eos_token_id"))
        split, valid, _ = load_splits(args, records, tokenizer, None)
        training, validation = split.dataset, valid.dataset
    texts = (json.dumps(training[i], ensure_ascii=False, default=str) for i in range(len(training)))
    sizes = np.array([len(text.encode(errors="replace")) for text in texts])

    def read(index: int) -> Row:
        if not has_tokenizer:
            sides = 2 if args.objective == "dpo" else 1
            tokens = max(2, math.ceil(sizes[index] / _BYTES_A_TOKEN / sides))
            return replace(_made_up(args, index, min(tokens, args.max_seq_length)), length=tokens)
        with contextlib.suppress(InputError):  # The run itself reports a broken row.
            return split[index]
        return Row((), 0)

    return read, sizes, len(validation), not has_tokenizer


def _longest_row(
    read: Callable[[int], Row],
    sizes: np.ndarray,
    known: np.ndarray,
    drawn: np.ndarray,
    args: SimpleNamespace,
) -> int:
    """Rows are read from the largest down, until none could be longer at the densest rate seen."""
    lengths = {row: read(row).length for row in known.tolist()}
    kept = {row: _kept_length(read(row)) for row in lengths}
    for row in drawn[np.argsort(-sizes[drawn])][:_MOST_LONG_ROWS].tolist():
        longest = max(kept.values())
        # A template's own tokens would make short rows seem dense.
        usual = statistics.median(lengths.values())
        rate = max(length / sizes[other] for other, length in lengths.items() if length >= usual)
        if longest >= min(args.max_seq_length, rate * sizes[row]):
            break
        lengths[row], kept[row] = read(row).length, _kept_length(read(row))
    return int(max(kept, key=kept.__getitem__))


def _kept_length(row: Row) -> int:
    """A row that is cut before its first target is not computed at all."""
    return max(map(len, row.sequences), default=0)
