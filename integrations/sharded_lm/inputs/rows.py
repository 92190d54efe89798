"""mlx-lm's formats of a row, and what makes one odd.

Whether an odd row can be trained on depends on the chat template, so it is later tried.
"""

import re
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from sharded_lm.inputs.errors import InputError, quote
from sharded_lm.inputs.jsonl import Row

# In the order that mlx-lm tries them: the option that renames each field, and its usual name.
_FORMATS = {
    "completions": {"prompt_feature": "prompt", "completion_feature": "completion"},
    "chat": {"chat_feature": "messages"},
    "text": {"text_feature": "text"},
}
_MESSAGE = '{"role": "user", "content": "..."}'
_ROLES = {"system", "user", "assistant", "tool"}
# Those that only some models have.
_RARE_ROLES = {"developer", "function", "ipython", "model", "observation"}
_SURROGATE = re.compile("[\ud800-\udfff]")


class Format:
    """As in mlx-lm, a file's first row sets it."""

    def __init__(self, first: Row, args: SimpleNamespace) -> None:
        formats = {
            kind: [getattr(args, option, usual) for option, usual in features.items()]
            for kind, features in _FORMATS.items()
        }
        exact = (kind for kind, fields in formats.items() if set(fields) <= first.keys())
        close = (k for k, fields in formats.items() if set(fields) <= _cased(first, fields).keys())
        if (kind := next(exact, None) or next(close, None)) is None:
            wanted = ", or ".join(" and ".join(map(repr, fields)) for fields in formats.values())
            raise InputError(
                f"expected the fields {wanted}, found {_names(first)}; rename them, or set "
                "prompt_feature, completion_feature, chat_feature or text_feature in the config"
            )
        if kind == "text" and args.mask_prompt:
            raise InputError(
                "text rows have no prompt to mask; drop mask_prompt, or use prompt and completion "
                "rows"
            )
        self.kind, self.fields, self._masks = kind, formats[kind], args.mask_prompt
        # A name that is used as written, though its letter case is probably a mistake.
        self.odd_case: str | None = None
        # The first role that no chat template is likely to know.
        self.unknown_role: str | None = None

    def tidy(self, row: Row) -> Row:
        """The row with its fields in the letter case that mlx-lm looks for."""
        row = _cased(row, self.fields)
        if self.kind != "text" and _cased(row, ["tools"]) is not row:
            self.odd_case = "another spelling of the field 'tools'"
        if self.kind == "chat" and isinstance(messages := row.get(self.fields[0]), list):
            keys = ["role", "content"]
            messages[:] = [_cased(m, keys) if isinstance(m, dict) else m for m in messages]
        return row

    def oddity(self, row: Row) -> str | None:
        for field in (field for field in self.fields if field not in row):
            return (
                f"the field {field!r} is missing (found {_names(row)}); give every row the format "
                "of the first"
            )
        if self.kind != "text" and not isinstance(row.get("tools"), list | None):
            return "'tools' is not a list; write it as [{...}, ...]"
        if self.kind == "chat":
            return self._of_messages(row[self.fields[0]])
        return next(filter(None, (_of_text(repr(f), row[f]) for f in self.fields)), None)

    def lacks_answer(self, row: Row) -> bool:
        """Templates write nothing for such an answer, or the word None."""
        if self.kind == "text":
            return False
        answer = row.get(self.fields[-1])
        if self.kind == "chat":
            last = answer[-1] if isinstance(answer, list) and answer else None
            if not isinstance(last, dict) or last.get("tool_calls"):
                return False
            answer = last.get("content")
        return answer is None or (isinstance(answer, str) and not answer.strip())

    def cause(self, row: Row, failure: Callable[[Row], str | None]) -> str | None:
        """Why `row` cannot be tokenized, if we can tell. `failure` gives the error of any row.

        Templates accept much that is odd, so a field is blamed only if mending it has an effect.
        """
        error, innocent = failure(row), False
        for oddity, mended in self._mends(row):
            if failure(mended) != error:
                return oddity
            innocent = True
        return None if innocent else self.oddity(row)

    def _mends(self, row: Row) -> Iterator[tuple[str, Row]]:
        """Each oddity of a message, with the row as it would be without it and all after it.

        The last comes first, so the error changes at the first of several that are alike.
        """
        messages = row.get(self.fields[0])
        if self.kind != "chat" or not isinstance(messages, list):
            return
        if not all(isinstance(message, dict) and "role" in message for message in messages):
            return
        messages = [dict(message) for message in messages]
        mended = row | {self.fields[0]: messages}
        for number, message in reversed(list(enumerate(messages, 1))):
            if oddity := _of_arguments(number, message):
                message["tool_calls"] = list(map(_without_arguments, message["tool_calls"]))
                yield oddity, mended
            if oddity := _of_content(number, message):
                message["content"] = "text"
                yield oddity, mended

    def _of_messages(self, messages: Any) -> str | None:
        if not isinstance(messages, list) or not messages:
            return f"{self.fields[0]!r} is not a list of messages; write it as [{_MESSAGE}, ...]"
        for number, message in enumerate(messages, 1):
            if not isinstance(message, dict) or not isinstance(role := message.get("role"), str):
                return f"message {number} has no 'role'; write it as {_MESSAGE}"
            if role not in _ROLES and role.lower() in _ROLES:
                self.odd_case = f"the role {quote(role)}"
            elif role not in _ROLES and role not in _RARE_ROLES and self.unknown_role is None:
                self.unknown_role = role
            if found := _of_arguments(number, message) or _of_content(number, message):
                return found
        if self._masks and len(messages) == 1:
            return "one message has no prompt to mask; add a reply or drop mask_prompt"
        return None


def _of_content(number: int, message: Row) -> str | None:
    return _of_text(f"the 'content' of message {number}", message.get("content"))


def _of_arguments(number: int, message: Row) -> str | None:
    """OpenAI's data has a tool call's arguments as JSON text, and most templates want an object."""
    calls = message.get("tool_calls")
    if not isinstance(calls, list):
        return None
    for call in calls:
        function = call.get("function", call) if isinstance(call, dict) else None
        if isinstance(function, dict) and isinstance(function.get("arguments"), str):
            return (
                f"the 'arguments' of a tool call in message {number} are text, and the model's "
                'chat template needs an object; write them as {"name": "value"}, not in quotes'
            )
    return None


def _without_arguments(call: Any) -> Any:
    if not isinstance(call, dict):
        return call
    if "function" in call:
        return call | {"function": _without_arguments(call["function"])}
    return call | {"arguments": {}}


def _of_text(what: str, text: Any) -> str | None:
    if not isinstance(text, str):
        return f"{what} is not a string; write it as text in double quotes"
    if not text.strip():
        return f"{what} is empty; fill it in or remove the row"
    if half := _SURROGATE.search(text):
        return f"{half[0]} is half of a character; remove or complete it"
    return None


def _cased(row: Row, names: list[str]) -> Row:
    """Renames a key only if it is the one spelling of a name that is missing."""
    for name in (name for name in names if name not in row):
        if len(spellings := [key for key in row if key.lower() == name.lower()]) == 1:
            row = {name if key in spellings else key: value for key, value in row.items()}
    return row


def _names(row: Row) -> str:
    return ", ".join(map(quote, list(row)[:8])) or "none"
