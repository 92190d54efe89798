"""Whether `mask_prompt` hides some of a row's answer.

mlx-lm masks as many tokens as the prompt has when it is rendered alone. That is too many if the
template opens a thought there that it leaves out of a finished chat, or if the prompt's last
token merges with the answer's first.
"""

import enum
from collections.abc import Callable
from typing import Any

_HALF_A_CHARACTER = "\ufffd"


class Hidden(enum.Enum):
    NOTHING = enum.auto()
    START = enum.auto()
    ALL = enum.auto()


def hidden_part(
    message: Any, tokens: list[int], prompt: list[int], decode: Callable[[list[int]], str]
) -> Hidden:
    """`message` is the last of the chat that gave `tokens`, and `prompt` has those before it."""
    masked = len(prompt)
    if masked < len(tokens) and tokens[:masked] == prompt:
        return Hidden.NOTHING
    answer = _text_of(message)
    if masked >= len(tokens):
        return Hidden.ALL if answer or message.get("tool_calls") else Hidden.NOTHING
    trained = _squeezed(decode(tokens[masked:]))
    # Templates of reasoning models may drop the thought, or lay it out in their own way.
    answer = answer.rpartition("</think>")[2]
    if answer in trained:
        return Hidden.NOTHING
    shared = next(i for i, token in enumerate(prompt) if token != tokens[i])
    rest = _squeezed(decode(tokens[shared:masked])) + trained
    if _HALF_A_CHARACTER in rest:  # The mask may end between the bytes of one.
        rest = _squeezed(decode(tokens[shared:]))
    start = rest.rfind(answer)
    if start < 0:  # The template or the tokenizer has rewritten it, so we cannot tell.
        return Hidden.NOTHING
    if start + len(answer) <= len(rest) - len(trained):
        return Hidden.ALL
    return Hidden.START


def _text_of(message: Any) -> str:
    content = message.get("content")
    if isinstance(content, list):
        content = "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return "" if content is None else _squeezed(str(content))


def _squeezed(text: str) -> str:
    """Templates trim text, and tokenizers do not always give its spaces back."""
    return "".join(text.split())
