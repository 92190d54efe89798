"""Splitting the command line into flags, as `mlx_lm.lora` does, with errors that name the fix."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from mlx_lm import lora

from sharded_lm.inputs import rules
from sharded_lm.inputs.errors import InputError, nearest, quote


def _spelt_out(parser: argparse.ArgumentParser, words: list[str]) -> Iterator[str]:
    """`mlx_lm.lora` takes any abbreviation that fits only one of its flags."""
    theirs = list(lora.build_parser()._option_string_actions)
    for word, following in zip(words, [*words[1:], "-"]):
        flag, equals, rest = word.partition("=")
        fits = [name for name in theirs if name.startswith(flag)]
        # With a file after it, even --resume is short for --resume-adapter-file there.
        with_file = flag == "--resume" and (equals or not following.startswith("-"))
        short = flag.startswith("--") and (with_file or flag not in parser._option_string_actions)
        yield fits[0] + equals + rest if short and len(fits) == 1 else word


def read_flags(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> dict[str, Any]:
    """The flags that were given, as text. A switch is "true", and several words are a list."""
    words = list(_spelt_out(parser, list(sys.argv[1:] if argv is None else argv)))

    def fail(message: str) -> NoReturn:
        raise InputError(f"{message}; see --help") from None

    parser.allow_abbrev = False
    parser.error = fail  # type: ignore[method-assign]
    for action in parser._actions:
        # A default would hide the config's value, and the option's rule gives the type.
        action.default, action.type = argparse.SUPPRESS, None
    given, extra = parser.parse_known_args(words)
    if extra:
        raise InputError(_unexpected(parser, extra[0]))
    return {key: "true" if value is True else value for key, value in vars(given).items()}


def _unexpected(parser: argparse.ArgumentParser, word: str) -> str:
    if word.lower().endswith((".yaml", ".yml")) and not word.startswith("-"):
        return f"unexpected argument {quote(word)}; put --config before it"
    if not word.startswith(("-", "\N{EN DASH}", "\N{EM DASH}")):
        return f"unexpected argument {quote(word)}; remove it, or put its flag before it"
    flag = word.partition("=")[0]
    name = flag.lstrip("-\N{EN DASH}\N{EM DASH}").lower().replace("_", "-")
    known = [s[2:] for s in parser._option_string_actions if s.startswith("--")]
    if (key := name.replace("-", "_")) in rules.FILE_ONLY:
        return f"unknown flag {quote(flag)}; {key!r} can be set only in the --config file"
    match = nearest(rules.OTHER_NAMES.get(key, name).replace("_", "-"), known)
    return f"unknown flag {quote(flag)}; " + (f"did you mean --{match}?" if match else "see --help")
