"""The commands' options: flags over a YAML file over defaults."""

import argparse
import copy
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

from mlx_lm import lora

from sharded_lm.inputs import rules, values
from sharded_lm.inputs.config_file import read_config
from sharded_lm.inputs.errors import InputError, nearest, quote
from sharded_lm.inputs.findings import Findings
from sharded_lm.inputs.values import Rule, Value
from sharded_optim.integration import declared

_STAGE = declared.OPTIONS["stage"]
# The optimizer's options, and those of the commands alone.
OPTIONS: dict[str, declared.Option] = {
    "zero_stage": replace(
        _STAGE,
        default="auto",
        values=(0, *_STAGE.values),  # type: ignore[misc]
        meaning=f"0 is stock mlx-lm. {_STAGE.meaning}",
    ),
    "resume": declared.Option(False, declared.Values.SWITCH, "Continue from the last checkpoint"),
    "keep_checkpoints": declared.Option(2, declared.Values.COUNT, "How many checkpoints to keep"),
} | {name: option for name, option in declared.OPTIONS.items() if name != "stage"}
OPTIONS["trainable"] = declared.Option(
    None, declared.Values.PATTERN, 'Parameters or modules to train as well. "*" is the whole model'
)
OPTIONS["row_shares"] = declared.Option(
    None, declared.Values.SHARES, "Each rank's part of a batch's rows, if they are not to be equal"
)
OPTIONS["epochs"] = declared.Option(
    None, declared.Values.NUMBER, "Train for this many passes over the data, in place of iters"
)
OPTIONS["keep_best"] = declared.Option(
    False, declared.Values.SWITCH, "Keep the weights with the lowest validation loss in best/"
)
OPTIONS["train_on"] = declared.Option(
    "all",
    ("all", "replies", "last_reply"),
    "Which tokens of a chat are targets: all, every reply, or the last reply",
)
DEFAULTS = {name: declared.as_text(option.default) for name, option in OPTIONS.items()}
_RULES = rules.RULES | {name: rules.rule_for_option(option) for name, option in OPTIONS.items()}
_RULES["resume"] = rules.read_resume
_RULES["offload"] = rules.or_off(_RULES["offload"], "none")
_RULES["max_grad_norm"] = rules.or_off(_RULES["max_grad_norm"], None)


def build_parser() -> argparse.ArgumentParser:
    """`mlx_lm.lora`'s parser with our flags added. Extend it, and give it to `parse`."""
    parser: argparse.ArgumentParser = lora.build_parser()
    parser.description = "LoRA, DoRA or full fine-tuning, sharded over the ranks with ZeRO."
    parser.allow_abbrev = False
    for action in parser._actions:
        if action.dest in rules.RULES:
            action.type = None  # `parse` reads the text, by the same rule as the YAML key.

    group = parser.add_argument_group("sharding")
    for name, option in OPTIONS.items():
        how: dict[str, Any] = {"help": f"{option.meaning}."}
        if option.values is declared.Values.SWITCH:
            how["action"] = "store_true"
        elif isinstance(option.values, tuple):
            how["metavar"] = f"{{{','.join(str(declared.as_text(v)) for v in option.values)}}}"
        else:
            how["metavar"] = option.values.name
            how["nargs"] = "+" if option.values is declared.Values.PATTERN else None
        how["help"] += f" Default is {DEFAULTS[name]}." if option.default else ""
        group.add_argument(f"--{name.replace('_', '-')}", **how)
    return parser


def parse(
    argv: Sequence[str] | None = None, parser: argparse.ArgumentParser | None = None
) -> SimpleNamespace:
    """The options as `mlx_lm.lora` would see them, and ours. Raises `InputError`.

    `parser` is `build_parser()` with more flags. Their dests are YAML keys too.
    """
    args, _, findings = read(argv, parser)
    findings.report()
    return args


def read(
    argv: Sequence[str] | None, parser: argparse.ArgumentParser | None = None
) -> tuple[SimpleNamespace, set[str], Findings]:
    """`parse`, the keys that were given, and the findings. A wrong key has its default."""
    parser, findings = parser or build_parser(), Findings()
    actions = {a.dest: a for a in parser._actions if a.default is not argparse.SUPPRESS}

    defaults = dict.fromkeys(actions) | lora.CONFIG_DEFAULTS | DEFAULTS
    defaults |= {key: a.default for key, a in actions.items() if a.default is not None}
    readers: dict[str, Rule] = {}
    for key, default in defaults.items():
        rule = _RULES.get(key) or (
            rules.rule_for_flag(actions[key]) if key in actions else values.anything
        )
        readers[key] = values.optional(rule) if default is None else rule
        if isinstance(default, str):  # As argparse does, for a default such as "24GB".
            defaults[key] = rule(Value(default, key))

    flags = {}
    for key, given in _read_flags(parser, argv, list(actions)).items():
        try:
            if key in _RULES and actions[key].nargs != 0:
                given = readers[key](_flag_value(given, actions[key].option_strings[-1], findings))
            flags[key] = given
        except InputError as error:
            findings.errors.append((f"--{key}", error))

    file = {}
    if flags.get("config"):
        ours = defaults.keys() - lora.CONFIG_DEFAULTS.keys()
        refuses = partial(rules.misses, ours)
        top = values.section(
            readers | rules.UNLISTED, hints=rules.HINTS, refuses=refuses, ours=ours
        )
        file = top(read_config(Path(flags["config"]), findings))
    args = SimpleNamespace(**copy.deepcopy(defaults) | file | flags)
    findings.excuse([*rules.unused(args), *flags, *["epochs"] * ("iters" in file | flags)])
    if flags.get("epochs") and "iters" in flags:
        findings.errors.append(("epochs", InputError("--epochs replaces --iters; give only one")))
    elif args.epochs and "epochs" not in flags and "iters" in file | flags:
        args.epochs, findings.ignored["epochs"] = None, "'iters' is set"
    return args, {*file, *flags}, findings


def optimizer_keywords(args: SimpleNamespace) -> Any:
    """The keywords of `ShardedOptimizer`."""
    keywords = {}
    for name, option in declared.OPTIONS.items():
        given = getattr(args, "zero_stage" if name == "stage" else name)
        choices = option.values if isinstance(option.values, tuple) else ()
        keywords[name] = next((c for c in choices if declared.as_text(c) == given), given)
    return keywords


def parse_size(size: str | float) -> int:
    """Bytes, from "24GB" (10^9 each), "1.5GiB" (2^30 each) or a number."""
    return values.size(Value(str(size), "size"))


def _flag_value(given: Any, flag: str, findings: Findings) -> Value:
    if isinstance(given, list) and len(given) > 1:
        return Value([Value(str(item), flag) for item in given], flag)
    return Value(str(given[0] if isinstance(given, list) else given), flag, findings=findings)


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


def _read_flags(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None, dests: list[str]
) -> dict[str, Any]:
    """Only the flags that were given, so that no flag's default hides a YAML value."""
    words = list(_spelt_out(parser, list(sys.argv[1:] if argv is None else argv)))

    def fail(message: str) -> NoReturn:
        # argparse replaces a type function's message with "invalid value".
        cause = getattr(sys.exception(), "__context__", None)
        if isinstance(cause, InputError):
            raise InputError(f"{message.partition(':')[0]}: {cause}") from None
        raise InputError(f"{message}; see --help") from None

    parser = copy.copy(parser)
    parser.allow_abbrev = False
    parser.error = fail  # type: ignore[method-assign]
    # argparse applies no default to an attribute that is already there.
    given, extra = parser.parse_known_args(words, argparse.Namespace(**dict.fromkeys(dests)))
    if extra:
        raise InputError(_unexpected(parser, extra[0]))
    return {key: value for key, value in vars(given).items() if value is not None}


def _unexpected(parser: argparse.ArgumentParser, word: str) -> str:
    if word.lower().endswith((".yaml", ".yml")) and not word.startswith("-"):
        return f"unexpected argument {quote(word)}; put --config before it"
    if not word.startswith(("-", "\N{EN DASH}", "\N{EM DASH}")):
        return f"unexpected argument {quote(word)}; remove it, or put its flag before it"
    flag = word.partition("=")[0]
    name = flag.lstrip("-\N{EN DASH}\N{EM DASH}").lower().replace("_", "-")
    known = [s[2:] for s in parser._option_string_actions if s.startswith("--")]
    if (key := name.replace("-", "_")) in _RULES | rules.UNLISTED and name not in known:
        return f"unknown flag {quote(flag)}; {key!r} can be set only in the --config file"
    match = nearest(rules.OTHER_NAMES.get(key, name).replace("_", "-"), known)
    return f"unknown flag {quote(flag)}; " + (f"did you mean --{match}?" if match else "see --help")
