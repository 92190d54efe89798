"""A chat in one form, whichever way its file spelt it."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from sharded_lm.inputs.errors import quote
from sharded_lm.inputs.formats import REPLY_ROLES, RESULT_ROLES, ROLES
from sharded_lm.rows.sequence import BadRow

# Templates and data sets each use one of these for a reply's thought.
THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")
# Keys by which a file marks a reply as one not to learn: OpenAI's, Axolotl's and ms-swift's.
_WEIGHT_KEYS = ("weight", "train", "loss")
_KNOWN_KEYS = {"role", "content", "tool_calls", "function_call", *THOUGHT_KEYS, *_WEIGHT_KEYS}
_TEXT_PARTS = {"text", "input_text", "output_text"}
_EXAMPLE = '{"role": "user", "content": "..."}'
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    # Its other fields, such as an id.
    rest: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Message:
    role: str
    text: str
    thought: str = ""
    calls: tuple[Call, ...] = ()
    # False if the row says not to learn it.
    learnt: bool = True
    # A tool's result, if it is no text. `text` is then its JSON.
    value: Any = None
    rest: dict[str, Any] = field(default_factory=dict)

    @property
    def is_reply(self) -> bool:
        return self.role in REPLY_ROLES


@dataclass(frozen=True)
class Chat:
    messages: tuple[Message, ...]
    tools: list[Any] | None = None


def from_messages(row: dict[str, Any], key: str) -> Chat:
    return Chat(_messages(row[key], key), _tools(row.get("tools")))


def from_pair(row: dict[str, Any], prompt_key: str, answer_key: str) -> Chat:
    """Each of the two is text, or a list of messages."""
    messages = (*_side(row, prompt_key, "user"), *_side(row, answer_key, "assistant"))
    return Chat(messages, _tools(row.get("tools")))


def from_answer(row: dict[str, Any], key: str) -> Chat:
    return Chat(_side(row, key, "assistant"), _tools(row.get("tools")))


def checked_text(text: str) -> str:
    if half := _SURROGATE.search(text):
        raise BadRow(f"{half[0]} is half of a character; remove or complete it")
    return text


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _side(row: dict[str, Any], key: str, role: str) -> tuple[Message, ...]:
    value = row[key]
    if isinstance(value, list) and any(isinstance(m, dict) and "role" in m for m in value):
        return _messages(value, key)
    return (_message({"role": role, "content": value}, repr(key)),)


def _messages(given: Any, key: str) -> tuple[Message, ...]:
    if not isinstance(given, list) or not given:
        raise BadRow(f"{key!r} is not a list of messages; write it as [{_EXAMPLE}, ...]")
    messages = []
    for number, message in enumerate(given, 1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise BadRow(f"message {number} has no 'role'; write it as {_EXAMPLE}")
        messages.append(_message(message, f"message {number}"))
    return tuple(messages)


def _message(given: dict[str, Any], where: str) -> Message:
    # A table, such as a data set of the Hub, gives every message all fields, some of them null.
    given = {key: value for key, value in given.items() if value is not None}
    role = given["role"].strip().lower()
    if role not in ROLES:
        role = given["role"]
    calls = _calls(given, where)
    thought = next((given[key] for key in THOUGHT_KEYS if given.get(key)), "")
    if not isinstance(thought, str):
        raise BadRow(f"the thought of {where} is not a string; write it as text in double quotes")
    if "content" not in given and not (calls or thought):
        raise BadRow(f"{where} is null or has no content; fill it in or remove the row")

    content, value = given.get("content", ""), None
    if _is_parts(content):
        text, thought_in_parts = _joined(content, where)
        thought += thought_in_parts
    elif isinstance(content, str):
        text = content
    else:
        text = as_json(content)
        if role in RESULT_ROLES:
            value = content
    if role not in REPLY_ROLES and (calls or thought):
        raise BadRow(
            f"{where} has a tool call or a thought, and the role {quote(role)}; only the "
            "assistant's messages can"
        )
    rest = {key: item for key, item in given.items() if key not in _KNOWN_KEYS}
    learnt = _is_learnt(given, where)
    return Message(role, checked_text(text), checked_text(thought), calls, learnt, value, rest)


def _is_parts(content: Any) -> bool:
    """A list of other things, such as a tool's records, is a value."""
    if not isinstance(content, list):
        return False
    kinds = [part.get("type") if isinstance(part, dict) else None for part in content]
    known = ("text", "thinking", "reasoning", "image", "audio", "video", "file", "tool_", "refusal")
    return any(isinstance(kind, str) and any(word in kind for word in known) for kind in kinds)


def _joined(parts: list[Any], where: str) -> tuple[str, str]:
    """The text of the parts, and that of their thoughts."""
    text = thought = ""
    for part in parts:
        if isinstance(part, str):
            part = {"type": "text", "text": part}
        kind = str(part.get("type")) if isinstance(part, dict) else type(part).__name__
        if kind in _TEXT_PARTS and isinstance(part.get("text"), str):
            text += part["text"]
        elif kind in THOUGHT_KEYS and isinstance(inner := part.get(kind) or part.get("text"), str):
            thought += inner
        else:
            raise BadRow(
                f"{where} has a part of type {quote(kind)}, which holds no text to train on; "
                "remove the part, or write a call under 'tool_calls'"
            )
    return text, thought


def _is_learnt(given: dict[str, Any], where: str) -> bool:
    weights = {key: given[key] for key in _WEIGHT_KEYS if key in given}
    for key, weight in weights.items():
        if weight not in (0, 1):
            raise BadRow(f"the {key!r} of {where} is {as_json(weight)[:20]}; write 0 or 1")
    return all(weights.values())


def _calls(message: dict[str, Any], where: str) -> tuple[Call, ...]:
    given = _parsed(message.get("tool_calls") or message.get("function_call") or [])
    calls = []
    for call in given if isinstance(given, list) else [given]:
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRow(
                f"a tool call in {where} has no 'name'; write it as "
                '{"function": {"name": "...", "arguments": {...}}}'
            )
        arguments = _parsed(function.get("arguments") or function.get("parameters") or {})
        if not isinstance(arguments, dict):
            raise BadRow(
                f"the 'arguments' of a tool call in {where} are not a JSON object; write them as "
                '{"name": "value"}'
            )
        own = ("function", "name", "arguments", "parameters")
        rest = {key: item for key, item in call.items() if key not in own and item is not None}
        calls.append(Call(function["name"], arguments, rest))
    return tuple(calls)


def _tools(given: Any) -> list[Any] | None:
    tools = _parsed(given or [])
    if not isinstance(tools, list):
        raise BadRow("'tools' is not a list; write it as [{...}, ...]")
    return tools or None


def _parsed(value: Any) -> Any:
    """What JSON text holds, however often it was quoted. Other text stays as it is."""
    while isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            break
    return value
