"""Turns an option as it was written into a typed value.

A scalar stays text until a rule reads it, so `3` and `"3"` are one number, `project_name: no` is
a name, and flags and YAML share their spellings.
"""

import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any

from sharded_lm.inputs.errors import InputError, nearest, quote
from sharded_lm.inputs.findings import Findings
from sharded_optim.integration import sizes


@dataclass(frozen=True)
class Value:
    """An option as written. `where` starts its messages: "run.yaml:3: iters" or "--iters"."""

    content: "str | list[Value] | dict[str, Value] | None"
    where: str
    quoted: bool = False
    findings: Findings = field(default_factory=Findings)
    name: str = ""  # Its key, below those of its sections, with dots between.

    def remark(self, text: str) -> None:
        self.findings.remarks.append(f"{self.where}: {text}")

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.where}: {problem}")

    def expected(self, what: str) -> InputError:
        if isinstance(self.content, str):
            found = quote(self.content)
        elif not self.content:
            found = "nothing"
        else:
            found = "a list" if isinstance(self.content, list) else "a section"
        return self.error(f"expected {what}, found {found}")

    @property
    def word(self) -> str:
        """A scalar in the form that rules match; empty for anything else."""
        if not isinstance(self.content, str):
            return ""
        return self.content.strip().lower().replace("\N{MINUS SIGN}", "-")


Rule = Callable[[Value], Any]

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "y", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "n", "0"), False
)


def _decimal(word: str) -> Decimal | None:
    if re.fullmatch("0x[0-9a-f]{1,16}", word):
        return Decimal(int(word, 16))
    return Decimal(word.replace("_", "")) if re.fullmatch(sizes.NUMBER, word) else None


def integer(
    what: str = "a whole number", allowed: Callable[[int], bool] = lambda _: True
) -> Callable[[Value], int]:
    def read(value: Value) -> int:
        if re.fullmatch(r"[1-9][0-9]{0,2}([.,][0-9]{3})+", value.word):  # One, or a thousand?
            raise value.expected(f"{what}, written without separators")
        found = _decimal(value.word)
        if value.name and not value.quoted and re.fullmatch("0[0-7]{2,20}", value.word):
            found = Decimal(int(value.word, 8))
            value.remark(f"YAML reads a leading zero as octal, so this is {found}")
        if found is None or found != int(found) or abs(found) >= 2**63 or not allowed(int(found)):
            raise value.expected(what)
        return int(found)

    return read


def at_least(minimum: int) -> Callable[[Value], int]:
    return integer(f"a whole number, {minimum} or more", lambda n: n >= minimum)


def number(
    what: str = "a number", allowed: Callable[[float], bool] = lambda _: True
) -> Callable[[Value], float]:
    def read(value: Value) -> float:
        found = _decimal(value.word)
        if found is None or not math.isfinite(found) or not allowed(float(found)):
            raise value.expected(
                f"{what}, with a point and no commas" if "," in value.word else what
            )
        return float(found)

    return read


def size(value: Value) -> int:
    count = sizes.parse_size(value.word)
    if count is None:
        raise value.expected(sizes.SIZE_EXAMPLES)
    return count


def boolean(value: Value) -> bool:
    if value.word not in _BOOLEANS:
        raise value.expected("true or false")
    if value.quoted and not _BOOLEANS[value.word]:
        value.remark("taken as false, but mlx_lm.lora takes any quoted text as true")
    return _BOOLEANS[value.word]


def text(value: Value) -> str:
    if not isinstance(value.content, str):
        raise value.expected("text")
    if re.fullmatch("[\u201c\u201e\u2018].*[\u201d\u201c\u2019]", value.content):
        raise value.expected("text in straight quotes or none")
    if re.search("[\0\ud800-\udfff]", value.content):
        raise value.expected("valid Unicode text")
    return value.content.strip()


def path(value: Value) -> str:
    return os.path.expanduser(text(value))


def choice(options: Iterable[Any], **other_spellings: Any) -> Rule:
    """One of `options`, in any case."""
    real = {str(option).lower(): option for option in options}

    def read(value: Value) -> Any:
        if value.word in real or value.word in other_spellings:
            return (real | other_spellings)[value.word]
        raise value.expected(f"one of {', '.join(real)}")

    return read


def list_of(rule: Rule) -> Callable[[Value], list[Any]]:
    """A list that is not empty. One item needs no brackets."""

    def read(value: Value) -> list[Any]:
        items = value.content if isinstance(value.content, list) else [value]
        if not items:
            raise value.expected("a list of one item or more")
        return [rule(item) for item in items]

    return read


def names(value: Value) -> list[str]:
    """Names or glob patterns, as a list or with commas between them."""
    # A comma inside a glob's [...] is part of the pattern.
    found = [
        name.strip()
        for item in list_of(text)(value)
        for name in re.findall(r"(?:\[[^\[\]]*\]|[^,])+", item)
        if name.strip()
    ]
    if not found:
        raise value.expected("one name or more")
    return found


def anything(value: Value) -> Any:
    """For settings whose type we cannot know: here alone, quotes make a scalar text."""
    if isinstance(value.content, dict):
        return {key: anything(item) for key, item in value.content.items()}
    if isinstance(value.content, list):
        return [anything(item) for item in value.content]
    if value.content is None or value.quoted:
        return value.content
    if re.fullmatch(sizes.NUMBER, value.word):
        return (number() if re.search("[.e]", value.word) else integer())(value)
    return _BOOLEANS.get(value.word, value.content) if len(value.word) > 1 else value.content


def section(
    rules: Mapping[str, Rule],
    *,
    required: Iterable[str] = (),
    hints: Mapping[str, str] = {},
    refuses: Callable[[str, Value], bool] = lambda *_: False,
    ours: Collection[str] = (),
) -> Callable[[Value], dict[str, Any]]:
    """Keys that each have a rule. A null or wrong key is left out, and the findings tell of it.

    An unknown key is ignored, unless `refuses` says otherwise. `hints` advise on such keys.
    mlx-lm knows all keys but `ours`, and only as they are spelt in `rules`.
    """

    def read(value: Value) -> dict[str, Any]:
        if not isinstance(value.content, dict):
            raise value.expected("'key: value' lines")
        keys = {w: re.sub(r"[-\s]", "_", w.strip().lstrip("-").lower()) for w in value.content}
        # Of several spellings, the one that mlx-lm would read, or else the last.
        chosen = {key: key if key in keys else written for written, key in keys.items()}
        found, findings = {}, value.findings
        for written, item in value.content.items():
            key = keys[written]
            name = f"{value.name}.{key}".lstrip(".")
            try:
                if key not in rules:
                    hint = hints.get(key) or _advice(key, rules)
                    if refuses(key, item):
                        raise item.error(
                            f"unknown key; {hint or 'the keys are ' + ', '.join(rules)}"
                        )
                    findings.ignored[item.name] = hint
                elif chosen[key] != written:
                    findings.ignored[item.name] = f"it repeats {quote(chosen[key])}"
                elif item.content is not None:
                    found[key] = rules[key](replace(item, name=name))
                    if written != key and key not in ours:
                        findings.respelt[name] = item.name
            except InputError as error:
                findings.errors.append((name, error))
        for key in required:
            if key not in chosen or value.content[chosen[key]].content is None:
                raise value.error(f"{key!r} is missing; add it")
        return found

    return read


def _advice(key: str, known: Mapping[str, Rule]) -> str:
    return f"did you mean {match!r}?" if (match := nearest(key, known)) else ""


def optional(rule: Rule) -> Rule:
    """Also accepts "none", with which a flag can undo the config file."""

    def read(value: Value) -> Any:
        unset = isinstance(value.content, str) and value.word in ("", "none", "null")
        return None if unset else rule(value)

    return read
