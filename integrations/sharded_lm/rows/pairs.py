"""The tokens of a preference row, in any of TRL's forms. Only the two answers are targets."""

from dataclasses import replace
from itertools import takewhile
from typing import Any

from sharded_lm.inputs.formats import PAIR_FIELDS
from sharded_lm.rows import messages
from sharded_lm.rows.chats import Chats
from sharded_lm.rows.messages import Chat
from sharded_lm.rows.sequence import BadRow, Row, Sequence
from sharded_lm.rows.sizes import shared_inputs
from sharded_lm.rows.texts import Texts


class Pairs:
    """`chats` trains every reply that is to be learnt, and `limit` is the most tokens."""

    def __init__(self, chats: Chats, texts: Texts, prompt_key: str, limit: int) -> None:
        self._chats, self._texts, self._prompt_key, self._limit = chats, texts, prompt_key, limit

    def row(self, row: dict[str, Any]) -> Row:
        if self._prompt_key not in row and all(isinstance(row[key], str) for key in PAIR_FIELDS):
            chosen, rejected = self._whole_texts(row)
        else:
            chosen, rejected = map(self._chats.row, self._chats_of(row))
        sequences = (*chosen.sequences, *(replace(s, sign=-1) for s in rejected.sequences))
        return Row(
            sequences if chosen.sequences and rejected.sequences else (),
            max(chosen.length, rejected.length),
            has_empty_reply=chosen.has_empty_reply,
        )

    def _whole_texts(self, row: dict[str, Any]) -> list[Row]:
        """Each has the prompt in it, and is used as written."""
        if row["chosen"][:1] != row["rejected"][:1]:
            raise BadRow(
                f"it has no {self._prompt_key!r}, and its two texts do not start alike; if another "
                "field holds the prompt, name that as prompt_feature"
            )
        sides = [self._texts.sequence(row[key], key) for key in PAIR_FIELDS]
        prompt = shared_inputs(*sides)
        return [Row.cut([Sequence.after(s.tokens.tolist(), prompt)], self._limit) for s in sides]

    def _chats_of(self, row: dict[str, Any]) -> list[Chat]:
        answers = [messages.from_answer(row, key) for key in PAIR_FIELDS]
        # Some data sets repeat the prompt in both answers, whether or not it has a field.
        if self._prompt_key not in row or self._repeat_the_prompt(row, answers):
            chats = answers
            both = zip(*(chat.messages[:-1] for chat in chats))
            prompt = len(list(takewhile(lambda pair: pair[0] == pair[1], both)))
            if not prompt:
                raise BadRow(
                    "its two answers start with different messages, so they have no prompt in "
                    f"common; give it as {self._prompt_key!r}, and only the replies as the answers"
                )
        else:
            chats = [messages.from_pair(row, self._prompt_key, key) for key in PAIR_FIELDS]
            prompt = len(chats[0].messages) - len(answers[0].messages)
        for key, chat in zip(PAIR_FIELDS, chats):
            if not any(message.is_reply for message in chat.messages[prompt:]):
                raise BadRow(f"{key!r} has no message with the role 'assistant'; add its reply")
        return [_with_system(row, _learning_after(prompt, chat)) for chat in chats]

    def _repeat_the_prompt(self, row: dict[str, Any], answers: list[Chat]) -> bool:
        if isinstance(row[self._prompt_key], str):
            return all(chat.messages[0].role in ("system", "user") for chat in answers)
        prompt = messages.from_answer(row, self._prompt_key).messages
        return all(chat.messages[: len(prompt)] == prompt for chat in answers)


def _with_system(row: dict[str, Any], chat: Chat) -> Chat:
    """Some data sets give the system prompt as a field of its own."""
    system = row.get("system")
    if not (system and isinstance(system, str)) or chat.messages[0].role == "system":
        return chat
    first = messages.Message("system", messages.checked_text(system))
    return replace(chat, messages=(first, *chat.messages))


def _learning_after(prompt: int, chat: Chat) -> Chat:
    given = (replace(m, learnt=False) if m.is_reply else m for m in chat.messages[:prompt])
    return replace(chat, messages=(*given, *chat.messages[prompt:]))
