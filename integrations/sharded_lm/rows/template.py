"""A model's chat template: rendering with it, and finding out what it does with a message.

A template is a program, so the only way to know is to give it a mark and see where that goes.
"""

import functools
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sharded_lm.rows.messages import THOUGHT_KEYS, Call, Chat, Message, as_json
from sharded_lm.rows.sequence import BadRow

# Letters alone, which no template escapes, trims or looks for.
MARK, _OTHER_MARK = "Zqxjmarkone", "Zqxjmarktwo"
_QUESTION = Message("user", "a")
# Mistral's templates insist on an id of nine characters.
_CALL_ID = "call00000"
_CALLING = Message("assistant", "", calls=(Call("f", {MARK: "b"}, {"id": _CALL_ID}),))
_UNFINISHED_TAG = re.compile(r"(<[^<>\s]*|\[[^\[\]\s]*)\Z")


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.stops: set[int] = set(tokenizer.eos_token_ids)
        # By a reply's shape, whether its calls are written.
        self._writes_calls: dict[tuple[int, bool, bool], bool] = {}

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=False)
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens)))

    def render(self, chat: Chat, prompting: bool = False) -> str:
        """With `prompting`, as when the model is to write the next message."""
        calls = any(message.calls for message in chat.messages)
        values = any(message.value is not None for message in chat.messages)
        as_objects = (calls and self._takes_objects, values and self._takes_values)
        try:
            return self._render(chat, prompting, *as_objects)
        except Exception as error:  # A template may raise anything.
            raise BadRow(
                f"the model's chat template fails on it ({error}); change the row"
            ) from None

    def writes_calls(self, chat: Chat) -> bool:
        """Whether each call of the last message is written, with its arguments."""
        *earlier, reply = chat.messages
        shape = (len(reply.calls), bool(reply.text), bool(reply.thought))
        if shape not in self._writes_calls:
            marks = [(f"{MARK}{n}x", f"{_OTHER_MARK}{n}x") for n in range(len(reply.calls))]
            calls = tuple(
                replace(call, name=name, arguments={"key": value})
                for call, (name, value) in zip(reply.calls, marks)
            )
            text = self.render(replace(chat, messages=(*earlier, replace(reply, calls=calls))))
            self._writes_calls[shape] = all(mark in text for pair in marks for mark in pair)
        return self._writes_calls[shape]

    def prompt_and_reply(self, chat: Chat) -> tuple[str, str]:
        """What the model is given before the last message, and what follows in a finished chat."""
        *earlier, reply = chat.messages
        finished = self.render(chat)
        bare = replace(reply, text=MARK, thought="", calls=())
        if not earlier:  # No template prompts from nothing.
            opening = self.render(replace(chat, messages=(bare,))).partition(MARK)[0]
            prompt = _shared_start([opening, finished])
            return prompt, finished[len(prompt) :]
        prompt = self.render(replace(chat, messages=tuple(earlier)), prompting=True)
        if finished.startswith(prompt) and _has_start_of(reply, finished[len(prompt) :]):
            return prompt, finished[len(prompt) :]

        # The two differ in the history, or in how they open the reply. So compare only what each
        # writes after the message before, and no further than where a reply's own text begins.
        *history, before = earlier
        marked = (*history, replace(before, text=before.text + _OTHER_MARK, value=None))
        texts = [
            self.render(replace(chat, messages=marked), prompting=True),
            self.render(replace(chat, messages=(*marked, bare))).partition(MARK)[0],
            self.render(replace(chat, messages=(*marked, reply))),
        ]
        if not all(_OTHER_MARK in text for text in texts):
            raise BadRow(
                f"the model's chat template drops message {len(earlier)}; change its role, or "
                "join it to another message"
            )
        ends = [text.rpartition(_OTHER_MARK)[2] for text in texts]
        return prompt, ends[-1][len(_shared_start(ends)) :]

    def stop_after(self, reply: Message) -> int:
        """For a template that ends no reply, as GLM's: there the next role's mark is the stop."""
        stop = self._stop_after_calls if reply.calls else self._stop_after_text
        if stop is None:
            raise BadRow(
                "the model's chat template ends no reply in a stop token, and its tokenizer has "
                "none; set eos_token in tokenizer_config.json"
            )
        return stop

    @functools.cached_property
    def _stop_after_text(self) -> int | None:
        return self._opening_stop(Message("assistant", "b"), _QUESTION)

    @functools.cached_property
    def _stop_after_calls(self) -> int | None:
        return self._opening_stop(_CALLING, Message("tool", "c", rest={"tool_call_id": _CALL_ID}))

    def _opening_stop(self, reply: Message, following: Message) -> int | None:
        usual: int | None = self._tokenizer.eos_token_id
        try:
            text = self.render(Chat((_QUESTION, reply, replace(following, text=_OTHER_MARK))))
        except BadRow:
            return usual
        before = self.encode(text.partition(_OTHER_MARK)[0])
        ended = self.encode(self.render(Chat((_QUESTION, reply))))
        stops, earlier = ([t for t in tokens if t in self.stops] for tokens in (before, ended))
        return stops[-1] if len(stops) > len(earlier) else usual

    @functools.cached_property
    def _takes_objects(self) -> bool:
        """Most templates turn a call's arguments into JSON themselves. A few want that text."""
        return self._writes_as_json(Chat((_QUESTION, _CALLING)), True, False)

    @functools.cached_property
    def _takes_values(self) -> bool:
        result = Message("tool", "", value={_OTHER_MARK: 1}, rest={"tool_call_id": _CALL_ID})
        chat = Chat((_QUESTION, _CALLING, result))
        return self._writes_as_json(chat, self._takes_objects, True, _OTHER_MARK)

    def _writes_as_json(self, chat: Chat, objects: bool, values: bool, key: str = MARK) -> bool:
        try:
            text = self._render(chat, False, objects, values)
        except Exception:
            return False
        return key in text and f"'{key}'" not in text  # Those quotes are Python's.

    def _render(self, chat: Chat, prompting: bool, objects: bool, values: bool) -> str:
        messages = [_for_template(message, objects, values) for message in chat.messages]
        text = self._tokenizer.apply_chat_template(
            messages, tools=chat.tools, add_generation_prompt=prompting, tokenize=False
        )
        return str(text)


def _for_template(message: Message, objects: bool, values: bool) -> dict[str, Any]:
    given: dict[str, Any] = message.rest | {"role": message.role, "content": message.text}
    if values and message.value is not None:
        given["content"] = message.value
    if message.thought:
        given |= dict.fromkeys(THOUGHT_KEYS, message.thought)
    for call in message.calls:
        arguments = call.arguments if objects else as_json(call.arguments)
        function = {"name": call.name, "arguments": arguments}
        given.setdefault("tool_calls", []).append(
            {"type": "function"} | call.rest | {"function": function}
        )
    return given


def _has_start_of(reply: Message, written: str) -> bool:
    """A prompt that ends as the answer happens to begin must not be taken to hold that part."""
    words = reply.text.rpartition("</think>")[2].split(maxsplit=1)
    return not words or words[0] in written


def _shared_start(texts: list[str]) -> str:
    """Two different tags that begin alike have nothing in common."""
    shared = os.path.commonprefix(texts)  # noqa: RUF071 (they are no paths)
    return _UNFINISHED_TAG.sub("", shared)
