"""What the trial of the data found, in a few lines. Each is a verb for the display and a text."""

from collections.abc import Iterator, Sequence
from types import SimpleNamespace

import numpy as np

from sharded_lm.compat.draws import Draws
from sharded_lm.inputs.trial import Split


def summary(
    args: SimpleNamespace, splits: Sequence[Split], draws: Sequence[Draws]
) -> Iterator[tuple[str, str]]:
    notes: list[str] = []
    for split, drawn in zip(splits, draws):
        rows = np.array(drawn.rows())
        if not rows.size:
            continue
        lengths, masked = np.array([(len(split[i][0]), split[i][1]) for i in rows.tolist()]).T
        kept = np.minimum(lengths, args.max_seq_length)
        # As mlx-lm counts: all but the first token, and one of padding where there is room.
        last = np.minimum(lengths, args.max_seq_length - 1)
        targets = np.maximum(0, last - np.maximum(masked, 1) + 1)
        line = f"{split.title()}: draws {rows.size:,} of {len(split):,} rows, with "
        line += f"{targets.sum():,} targets"
        if args.mask_prompt:
            line += f"; {np.minimum(masked, kept).sum():,} tokens are masked"
        if (cut := rows[lengths > kept]).size:
            line += f"; {(lengths - kept).sum():,} tokens are cut off"
        yield "data", line
        if split.name == "train":
            notes += _never_drawn(args, split, drawn)
            notes += _note(
                split,
                cut.tolist(),
                f"rows that are cut to {args.max_seq_length:,} tokens",
                f"The longest has {lengths.max():,}: raise max_seq_length, or split them",
            )
            notes += _note(
                split,
                rows[targets == 0].tolist(),
                "rows with no target",
                "If their prompts fill max_seq_length, raise it",
            )
            notes += _lost_answers(split, set(rows.tolist()))
    for note in notes:
        yield "note", note


def _never_drawn(args: SimpleNamespace, split: Split, drawn: Draws) -> list[str]:
    if drawn.complete():
        return _note(
            split,
            drawn.left_over,
            f"rows that are never drawn, as they do not fill a batch of {args.batch_size}",
            f"To train on all, add {args.batch_size - len(drawn.left_over)} or change batch_size",
        )
    missed = len(split) - len(drawn.rows())
    return [f"rows that are never drawn: {missed:,}. One pass takes {drawn.batches:,} iterations"]


def _lost_answers(split: Split, drawn: set[int]) -> list[str]:
    lacking = []
    if source := split.source:
        lacking = [i for i in source.odd if i in drawn and source.form.lacks_answer(split.rows[i])]
    empty = _note(
        split, lacking, "rows whose answer is empty or null", "Fill them in or remove them"
    )
    replies = _note(
        split,
        [index for index in split.replies_hidden if index in drawn],
        "chats in which mask_prompt hides earlier replies",
        "Only the last message is trained: give each reply a row of its own, or drop mask_prompt",
    )
    starts = _note(
        split,
        [index for index in split.start_hidden if index in drawn],
        "rows in which mask_prompt hides the start of the answer",
        "The chat template writes the prompt in another way alone: change it, or drop mask_prompt",
    )
    return empty + replies + starts


def _note(split: Split, rows: Sequence[int], what: str, advice: str) -> list[str]:
    if not rows:
        return []
    return [f"{what}: {len(rows):,}, first {split.place(rows[0])}. {advice}"]
