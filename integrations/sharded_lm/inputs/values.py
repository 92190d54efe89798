"""Rules, which turn an option as it was written into a typed value, or raise a ValueError.

A scalar stays text until a rule reads it, so `3` and `"3"` are one number, `project_name: no` is
a name, and flags and YAML share their spellings.
"""

import math
import os
import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any, TypeVar

import yaml
from mlx_lm.lora import yaml_loader

from sharded_lm.inputs.errors import InputError, quote
from sharded_optim.integration import sizes

Rule = Callable[[Any], Any]
_Result = TypeVar("_Result")
_TRUE = ("true", "yes", "on", "y", "1")
_FALSE = ("false", "no", "off", "n", "0")


class Unquoted(str):
    """A scalar of a config file that mlx-lm takes for a number or a boolean."""


def read(rule: Callable[[Any], _Result], written: Any, where: str) -> _Result:
    """`where` starts the error: "run.yaml:3: iters" or "--iters"."""
    try:
        return rule(written)
    except (ValueError, OverflowError) as error:
        raise InputError(f"{where}: {error}") from None


def expected(what: str, written: Any) -> InputError:
    if isinstance(written, str):
        found = quote(written)
    elif not written:
        found = "nothing"
    else:
        found = "a list" if isinstance(written, list) else "a section"
    return InputError(f"expected {what}, found {found}")


def word(written: Any) -> str:
    """A scalar in the form that rules match. Empty for anything else."""
    return written.strip().lower() if isinstance(written, str) else ""


def anything(written: Any) -> Any:
    """As mlx-lm reads it, for settings whose type we cannot know."""
    if isinstance(written, dict):
        return {str(key): anything(item) for key, item in written.items()}
    if isinstance(written, list):
        return [anything(item) for item in written]
    return yaml.load(str(written), yaml_loader) if isinstance(written, Unquoted) else written


def is_octal(written: Any) -> bool:
    return isinstance(written, Unquoted) and bool(re.fullmatch("0[0-7]{2,20}", written))


def _decimal(written: Any) -> Decimal | None:
    is_number = re.fullmatch(sizes.NUMBER, word(written))
    return Decimal(word(written).replace("_", "")) if is_number else None


def integer(
    what: str = "a whole number", allowed: Callable[[int], bool] = lambda _: True
) -> Callable[[Any], int]:
    def rule(written: Any) -> int:
        if re.fullmatch(r"[1-9][0-9]{0,2}([.,][0-9]{3})+", word(written)):  # One, or a thousand?
            raise expected(f"{what}, written without separators", written)
        found = anything(written) if is_octal(written) else _decimal(written)
        if found is None or found != int(found) or abs(found) >= 2**63 or not allowed(int(found)):
            raise expected(what, written)
        return int(found)

    return rule


def at_least(minimum: int) -> Callable[[Any], int]:
    return integer(f"a whole number, {minimum} or more", lambda n: n >= minimum)


def number(
    what: str = "a number", allowed: Callable[[float], bool] = lambda _: True
) -> Callable[[Any], float]:
    def rule(written: Any) -> float:
        found = _decimal(written)
        if found is None or not math.isfinite(found) or not allowed(float(found)):
            how = ", with a point and no commas" if "," in word(written) else ""
            raise expected(what + how, written)
        return float(found)

    return rule


def size(written: Any) -> int:
    count = sizes.parse_size(word(written))
    if count is None:
        raise expected(sizes.SIZE_EXAMPLES, written)
    return count


def positive_size(written: Any) -> int:
    if count := size(written):
        return count
    raise expected("a size above 0, such as 24GB", written)


def boolean(written: Any) -> bool:
    if word(written) not in _TRUE + _FALSE:
        raise expected("true or false", written)
    return word(written) in _TRUE


def text(written: Any) -> str:
    if not isinstance(written, str):
        raise expected("text", written)
    if re.fullmatch("[\u201c\u201e\u2018].*[\u201d\u201c\u2019]", written):
        raise expected("text in straight quotes or none", written)
    if re.search("[\0\ud800-\udfff]", written):
        raise expected("valid Unicode text", written)
    return written.strip()


def path(written: Any) -> str:
    return os.path.expanduser(text(written))


def choice(options: Iterable[Any], **other_spellings: Any) -> Rule:
    """One of `options`, in any case."""
    real = {str(option).lower(): option for option in options}
    spellings = real | other_spellings

    def rule(written: Any) -> Any:
        if word(written) not in spellings:
            raise expected(f"one of {', '.join(real)}", written)
        return spellings[word(written)]

    return rule


def list_of(rule: Rule) -> Callable[[Any], list[Any]]:
    """A list that is not empty. One item needs no brackets."""

    def each(written: Any) -> list[Any]:
        if written == []:
            raise expected("a list of one item or more", written)
        return list(map(rule, written)) if isinstance(written, list) else [rule(written)]

    return each


def parts(written: Any, separator: str = ",") -> list[str]:
    """One for each rank, as a list or with the pattern `separator` between them."""
    found = [part for item in list_of(text)(written) for part in re.split(separator, item)]
    return [part for part in found if part.strip()] or [""]


def names(written: Any) -> list[str]:
    """Names or glob patterns, as a list or with commas between them."""
    # A comma inside a glob's [...] is part of the pattern.
    found = [
        name.strip()
        for item in list_of(text)(written)
        for name in re.findall(r"(?:\[[^\[\]]*\]|[^,])+", item)
        if name.strip()
    ]
    if not found:
        raise expected("one name or more", written)
    return found


def optional(rule: Rule) -> Rule:
    """Also accepts "none", with which a flag can undo the config file."""
    return lambda written: None if is_unset(written) else rule(written)


def is_unset(written: Any) -> bool:
    return isinstance(written, str) and word(written) in ("", "none", "null")
