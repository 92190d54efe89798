"""The tokens of a chat, with each reply as the model would have written it.

A reply is trained after the very prompt that the model would be given for it. Usually each prompt
continues the text before it, and the chat is one sequence. Where a template rewrites earlier turns,
as Qwen3's does when it drops their thoughts, a new sequence starts.
"""

import re
from dataclasses import replace

from sharded_lm.inputs.errors import quote
from sharded_lm.inputs.formats import ROLES
from sharded_lm.rows.messages import Chat, Message
from sharded_lm.rows.sequence import BadRow, Row, Sequence
from sharded_lm.rows.template import MARK, Template

_OPEN, _CLOSE = "<think>", "</think>"
_THOUGHT_TAG = re.compile("</?think>")
_DROPS = "the model's chat template drops"


class Chats:
    """`train_on` is the option's value, and `limit` the most tokens in a sequence."""

    def __init__(self, template: Template, train_on: str, limit: int) -> None:
        self._template, self._train_on, self._limit = template, train_on, limit

    def row(self, chat: Chat) -> Row:
        messages, everything = chat.messages, self._train_on == "all"
        replies = [index for index, message in enumerate(messages) if message.is_reply]
        self._check_roles(chat, replies)
        taken = replies[-1:] if self._train_on == "last_reply" else replies
        chain, done = _Chain(), 0
        for index in taken:
            so_far, reply = replace(chat, messages=messages[: index + 1]), messages[index]
            prompt, written = self._template.prompt_and_reply(so_far)
            self._check_context(so_far, prompt, done)
            given, own = self._tokens(prompt, self._whole(so_far, prompt, written))
            self._add_context(chain, given, so_far, done, prompting=True)
            chain.extend(self._ended(own, reply), reply.learnt)
            done = index + 1
            if len(given) >= self._limit:  # Every later reply would be cut off too.
                break
        else:
            if everything:
                self._add_ending(chain, chat, done)
        trained = [messages[index] for index in taken if messages[index].learnt]
        return Row.cut(
            chain.sequences(),
            self._limit,
            hides_replies=any(messages[index].learnt for index in replies[: -len(taken)]),
            has_empty_reply=not all(m.text.strip() or m.calls or m.thought for m in trained),
        )

    def _check_roles(self, chat: Chat, replies: list[int]) -> None:
        if self._train_on == "all":
            for number, message in enumerate(chat.messages, 1):
                if not (message.learnt or message.is_reply):
                    raise BadRow(
                        f"message {number} is marked as not to be learnt, and train_on is all; "
                        "set train_on to replies, or remove its weight"
                    )
        elif not replies:
            raise BadRow(
                "no message has the role 'assistant', so there is no reply to train on; add one, "
                "or set train_on to all and drop mask_prompt"
            )

    def _add_ending(self, chain: "_Chain", chat: Chat, done: int) -> None:
        """What the template writes after the last reply's stop token, and any later messages."""
        text = self._template.render(chat)
        tokens = self._template.encode(text)
        if done < len(chat.messages):
            self._check_context(chat, text, done)
            self._add_context(chain, tokens, chat, done, prompting=False)
        elif chain.leads_to(tokens):
            chain.move_to(tokens, 0)

    def _add_context(
        self, chain: "_Chain", tokens: list[int], chat: Chat, done: int, prompting: bool
    ) -> None:
        """The first `done` messages are in the chain. If `prompting`, `tokens` lack the last."""
        known = chat.messages[:-1] if prompting else chat.messages
        if self._train_on != "all" or done == len(known):
            first_target = len(tokens)
        elif not done or chain.leads_to(tokens):
            first_target = 0
        else:
            # The earlier turns have been trained in another sequence.
            new = replace(known[done], text=MARK, value=None)
            marked = replace(chat, messages=(*known[:done], new, *known[done + 1 :]))
            before = self._template.render(marked, prompting).partition(MARK)[0]
            first_target = _shared_length(self._template.encode(before), tokens)
        chain.move_to(tokens, first_target)

    def _check_context(self, chat: Chat, text: str, done: int) -> None:
        """`text` must hold all that the replies answer, from message `done` on."""
        squeezed = _squeezed(text)
        for index, message in enumerate(chat.messages[done:], done):
            so_far = replace(chat, messages=chat.messages[: index + 1])
            if message.calls and not self._template.writes_calls(so_far):
                raise BadRow(
                    f"{_DROPS} a tool call of message {index + 1}; use a model whose template "
                    "knows tools, give each call a message of its own, or write it in 'content'"
                )
            if message.is_reply or _squeezed(message.text) in squeezed:
                continue
            # The template may only have quoted it.
            marked = (*chat.messages[:index], replace(message, text=MARK, value=None))
            if not self._shows_mark(replace(chat, messages=marked + chat.messages[index + 1 :])):
                fix = "join it to another message" if message.role in ROLES else "rename it"
                raise BadRow(
                    f"{_DROPS} message {index + 1}, whose role is {quote(message.role)}; {fix}. "
                    "The usual roles are system, user, assistant and tool"
                )
        if chat.tools and not done:
            without = replace(chat, tools=None)
            if self._template.render(chat) == self._template.render(without):
                raise BadRow(
                    f"{_DROPS} the row's 'tools'; use a model whose template knows tools, or "
                    "describe them in a message and remove that field"
                )

    def _shows_mark(self, chat: Chat) -> bool:
        """In the prompt for the last message if that is a reply, and else in the whole chat."""
        if chat.messages[-1].is_reply:
            return MARK in self._template.render(replace(chat, messages=chat.messages[:-1]), True)
        return MARK in self._template.render(chat)

    def _whole(self, chat: Chat, prompt: str, written: str) -> str:
        """`written`, if it has all of the last message or can plainly be made to."""
        *earlier, reply = chat.messages
        inline, _, answer = reply.text.rpartition(_CLOSE)
        thoughts = [reply.thought, _THOUGHT_TAG.sub("", inline)]
        if prompt.rstrip().endswith(_OPEN):
            if _CLOSE not in written:
                # The model starts inside a thought, and the template has left that out.
                thought = "\n".join(filter(None, map(str.strip, thoughts)))
                written = f"{thought}\n{_CLOSE}\n\n{written.lstrip()}"
            elif written.lstrip().startswith(_OPEN):
                written = written.lstrip().removeprefix(_OPEN).lstrip("\n")
        if not reply.learnt:
            return written

        squeezed, where = _squeezed(written), f"message {len(chat.messages)}"
        if any(_squeezed(thought) not in squeezed for thought in thoughts):
            raise BadRow(
                f"{_DROPS} the thought of {where}; use a model that thinks, or remove the thought"
            )
        if _squeezed(answer.removeprefix(_OPEN)) not in squeezed:
            marked = replace(reply, text=f"{MARK} {answer} {MARK}")
            if self._template.render(replace(chat, messages=(*earlier, marked))).count(MARK) < 2:
                fix = "give its text a message of its own" if reply.calls else "change the row"
                raise BadRow(f"{_DROPS} the content of {where}, or a part of it; {fix}")
        return written

    def _tokens(self, prompt: str, written: str) -> tuple[list[int], list[int]]:
        encode, decode = self._template.encode, self._template.decode
        given, together = encode(prompt), encode(prompt + written)
        if together[: len(given)] == given:
            return given, together[len(given) :]
        # A token spans the end of the prompt, which the model could not have written. Some
        # tokenizers start a text with a space, and do not after a line break.
        for lead in ("", "\n"):
            own = encode(lead + written)[len(encode(lead)) :]
            if decode(given + own) == decode(together):
                return given, own
        shared = _shared_length(given, together)
        return together[:shared], together[shared:]

    def _ended(self, tokens: list[int], reply: Message) -> list[int]:
        """Up to the stop token at which generating would end."""
        template = self._template
        places = [place for place, token in enumerate(tokens) if token in template.stops]
        if places and places[-1] < len(tokens) - 1:
            # Those in the reply's own text are not its end.
            said = template.encode(reply.thought + reply.text)
            if len(places) <= sum(token in template.stops for token in said):
                places = []
        if not places:
            return [*tokens, template.stop_after(reply)]
        end = places.pop()
        while places and not template.decode(tokens[places[-1] + 1 : end]).strip():
            end = places.pop()
        return tokens[: end + 1]


class _Chain:
    """Sequences, of which the last may still grow."""

    def __init__(self) -> None:
        self._finished: list[Sequence] = []
        self._tokens: list[int] = []
        self._is_target: list[bool] = []

    def leads_to(self, tokens: list[int]) -> bool:
        return tokens[: len(self._tokens)] == self._tokens

    def move_to(self, tokens: list[int], first_target: int) -> None:
        """Make `tokens` the last sequence. Those that this adds are targets, from that place on."""
        if not self.leads_to(tokens):
            self._finished = self.sequences()
            self._tokens, self._is_target = [], []
        added = range(len(self._tokens), len(tokens))
        self._is_target += [place >= first_target for place in added]
        self._tokens = list(tokens)

    def extend(self, tokens: list[int], are_targets: bool) -> None:
        self._tokens += tokens
        self._is_target += [are_targets] * len(tokens)

    def sequences(self) -> list[Sequence]:
        return [*self._finished, Sequence.of(self._tokens, self._is_target)]


def _shared_length(first: list[int], second: list[int]) -> int:
    differing = (place for place, (a, b) in enumerate(zip(first, second)) if a != b)
    return next(differing, min(len(first), len(second)))


def _squeezed(text: str) -> str:
    """Templates trim text, and lay it out in their own way."""
    return "".join(text.split())
