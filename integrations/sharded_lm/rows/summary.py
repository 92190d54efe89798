"""What the trial of the data found, in a few lines. Each is a verb for the display and a text."""

import itertools
import math
from collections.abc import Callable, Iterator
from collections.abc import Sequence as Items
from types import SimpleNamespace

from sharded_lm.rows.sequence import Row, Sequence
from sharded_lm.rows.split import Split
from sharded_lm.rows.trial import Drawn

# Of a long stretch of the row that is shown, so many characters at each end.
_SHOWN = 80
_MOST_STRETCHES = 8


def summary(args: SimpleNamespace, drawn: Drawn) -> Iterator[tuple[str, str]]:
    used = {split: indices for split, indices in drawn.items() if indices}
    for split, indices in used.items():
        sequences = [sequence for index in indices for sequence in split[index].sequences]
        targets = sum(sequence.targets for sequence in sequences)
        line = f"{split.title()}: draws {len(indices):,} of {len(split):,} rows, with "
        line += f"{targets:,} targets among {sum(map(len, sequences)):,} tokens"
        yield "data", line
    for split, indices in itertools.islice(used.items(), 1):
        yield from _example(split, indices)
        if split.name == "train":
            yield from (("note", note) for note in _notes(args, split, indices))


def _example(split: Split, indices: Items[int]) -> Iterator[tuple[str, str]]:
    for index in itertools.islice((i for i in indices if split[i].sequences), 1):
        learnt = [sequence for sequence in split[index].sequences if sequence.sign > 0]
        shown = _marked(learnt[-1], split.tokenizer.decode)
        yield "row", f"{split.place(index)}, with its targets in ⟦⟧: {shown}"


def _marked(sequence: Sequence, decode: Callable[[list[int]], str]) -> str:
    stretches = []
    pairs = zip(sequence.tokens.tolist(), sequence.is_target.tolist())
    for are_targets, own in itertools.groupby(pairs, key=lambda pair: pair[1]):
        text = decode([token for token, _ in own])
        if len(text) > 2 * _SHOWN:
            text = f"{text[:_SHOWN]} … {text[-_SHOWN:]}"
        stretches.append(f"⟦{text}⟧" if are_targets else text)
    if len(stretches) > _MOST_STRETCHES:
        stretches[_MOST_STRETCHES // 2 : -_MOST_STRETCHES // 2] = [" … "]
    return "".join(stretches)


def _notes(args: SimpleNamespace, split: Split, indices: Items[int]) -> Iterator[str]:
    if missed := len(split) - len(indices):
        one_pass = math.ceil(len(split) / args.batch_size)
        yield f"rows that are never drawn: {missed:,}. One epoch takes {one_pass:,} iterations"
    longest = max(split[index].length for index in indices)
    kinds: list[tuple[Callable[[Row], bool], str, str]] = [
        (
            lambda row: row.length > args.max_seq_length,
            f"rows that are cut to {args.max_seq_length:,} tokens",
            f"The longest has {longest:,} or more: raise max_seq_length, or split them",
        ),
        (
            lambda row: not row.sequences,
            "rows with no target",
            "They count for nothing. If their prompts fill max_seq_length, raise it",
        ),
        (
            lambda row: row.has_empty_reply,
            "rows with an empty reply",
            "They teach the model to say nothing: fill them in or remove them",
        ),
        (
            lambda row: row.hides_replies,
            "chats with earlier replies",
            "Only the last is trained. For all of them, set train_on: replies",
        ),
        (
            lambda row: sum(sequence.sign > 0 for sequence in row.sequences) > 1,
            "chats that take several sequences",
            "The chat template rewrites earlier turns, so each reply follows its own prompt",
        ),
    ]
    for applies, what, advice in kinds:
        if found := [index for index in indices if applies(split[index])]:
            yield f"{what}: {len(found):,}, first {split.place(found[0])}. {advice}"
