"""The rows of the training, validation or test data, as tokens."""

from collections.abc import Sized
from types import SimpleNamespace
from typing import Any, Protocol

from sharded_lm.compat.datasets import digest_of, row_and_fields
from sharded_lm.inputs import data
from sharded_lm.inputs.errors import InputError, quote
from sharded_lm.inputs.formats import missing_field
from sharded_lm.rows import messages
from sharded_lm.rows.chats import Chats
from sharded_lm.rows.pairs import Pairs
from sharded_lm.rows.sequence import BadRow, Row, Sequence
from sharded_lm.rows.template import Template
from sharded_lm.rows.texts import Texts


class Rows(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row: ...

    def digest(self) -> str | None:
        """A hash of the rows and of how they are read, if one can be made."""


class Tokenized:
    """A caller's data set, whose items are tokens and an offset, as mlx-lm's trainer takes them."""

    def __init__(self, dataset: Any, limit: int) -> None:
        self._dataset, self._limit = dataset, limit

    def __len__(self) -> int:
        return len(self._dataset) if isinstance(self._dataset, Sized) else 0

    def __getitem__(self, index: int) -> Row:
        item = self._dataset[index]
        is_pair = len(item) == 2 and hasattr(item[0], "__len__")
        tokens, masked = item if is_pair else (item, 0)
        return Row.cut([Sequence.after(tokens, masked)], self._limit)

    def digest(self) -> str | None:
        return digest_of(self._dataset, self._limit)


class Split:
    """One of mlx-lm's data sets. We tokenize and check a row when it is first read.

    Its tokens are then kept in five bytes each, where mlx-lm's lists would take about forty.
    """

    def __init__(
        self,
        name: str,
        dataset: Any,
        source: data.Source | None,
        tokenizer: Any,
        vocabulary: int | None,
        args: SimpleNamespace,
    ) -> None:
        self.name, self.dataset, self.source, self.tokenizer = name, dataset, source, tokenizer
        self._vocabulary = vocabulary
        self._limit, self._train_on = args.max_seq_length, args.train_on
        self._texts = Texts(tokenizer)
        self._chats = Chats(Template(tokenizer), args.train_on, args.max_seq_length)
        self._pairs = None
        if args.objective == "dpo":
            prompt_key = getattr(args, "prompt_feature", "prompt")
            self._pairs = Pairs(self._chats, self._texts, prompt_key, self._limit)
        self._rows: dict[int, Row] = {}

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Row:
        if index not in self._rows:
            try:
                self._rows[index] = self._checked(self._tokenize(index))
            except BadRow as problem:
                raise InputError(f"{self.place(index)}: {problem}") from None
        return self._rows[index]

    def digest(self) -> str | None:
        # The data set itself tells the other two values apart, by its `mask_prompt`.
        settings = [self._train_on] if self._train_on == "replies" else []
        return digest_of(self.dataset, self._limit, *settings)

    def title(self) -> str:
        return self.source.path.name if self.source else f"the {self.name} split"

    def place(self, index: int) -> str:
        if self.source:
            return f"{self.source.path}:{self.source.lines[index]}"
        return f"row {index + 1} of {self.title()}"

    def _tokenize(self, index: int) -> Row:
        row, kind, fields = row_and_fields(self.dataset, index)
        if problem := missing_field(row, fields):
            raise BadRow(problem)
        if self._pairs:
            return self._pairs.row(row)
        if kind == "text":
            (field,) = fields
            return Row.cut([self._texts.sequence(row[field], field)], self._limit)
        if kind == "chat":
            return self._chats.row(messages.from_messages(row, *fields))
        return self._chats.row(messages.from_pair(row, *fields))

    def _checked(self, row: Row) -> Row:
        """MLX does not check an index: it would read whatever lies behind the table."""
        token = max((int(sequence.tokens.max()) for sequence in row.sequences), default=0)
        if self._vocabulary and token >= self._vocabulary:
            raise BadRow(
                f"the token {quote(self.tokenizer.decode([token]))} has the id {token}, and the "
                f"model's embedding has only {self._vocabulary} rows; add rows to the embedding "
                "and the head and raise vocab_size, or take the token out of the tokenizer"
            )
        return row


def load_splits(
    args: SimpleNamespace, records: data.Records | None, tokenizer: Any, vocabulary: int | None
) -> list[Split]:
    """The train, valid and test sets. No row is tokenized yet."""
    sources = records.sources if records else {}
    return [
        Split(name, dataset, sources.get(name), tokenizer, vocabulary, args)
        for name, dataset in zip(data.SPLITS, data.datasets(args, records, tokenizer))
    ]
