"""The commands' options: flags over a YAML file over defaults."""

import argparse
import copy
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import mlx.core as mx
from mlx_lm import lora

from sharded_lm import values
from sharded_lm.config_file import read_config
from sharded_lm.errors import InputError, nearest, quote
from sharded_lm.option_rules import (
    HINTS,
    OTHER_NAMES,
    RESUME_TAKES_NO_FILE,
    RULES,
    UNLISTED,
    rule_for_flag,
)
from sharded_lm.values import Rule, Value

__all__ = [
    "DEFAULTS",
    "InputError",
    "build_parser",
    "check_adapters",
    "check_batch_size",
    "check_model",
    "check_train_or_test",
    "optimizer_keywords",
    "parse",
    "parse_size",
]

DEFAULTS: dict[str, Any] = {
    "zero_stage": 3,
    "resume": False,
    "keep_checkpoints": 2,
    "master_dtype": "float32",
    "compute_dtype": None,
    "reduce_dtype": None,
    "max_grad_norm": None,
    "memory_budget": None,
    "timeout": 600.0,
    "units": None,
}


def build_parser() -> argparse.ArgumentParser:
    """`mlx_lm.lora`'s parser with our flags added. Extend it, and give it to `parse`."""
    parser: argparse.ArgumentParser = lora.build_parser()
    parser.description = "LoRA, DoRA or full fine-tuning, sharded over the ranks with ZeRO."
    parser.allow_abbrev = False
    for action in parser._actions:
        if action.dest in RULES:
            action.type = None  # `parse` reads the text, by the same rule as the YAML key.

    add = parser.add_argument_group("sharding").add_argument
    add(
        "--zero-stage",
        metavar="{0,1,2,3,auto}",
        help="What to shard. 0: nothing, as mlx_lm.lora. 1: masters and optimizer state. "
        "2: also gradients. 3: also weights. auto: whichever sends least and fits. "
        "Default is 3; it may become auto.",
    )
    add(
        "--resume",
        action="store_true",
        help="Continue from the last checkpoint. For a weights file, use --resume-adapter-file.",
    )
    add(
        "--keep-checkpoints",
        metavar="N",
        help="How many checkpoints to keep. Default is 2; 0 turns checkpoints off.",
    )
    add(
        "--master-dtype",
        metavar="{float32,model}",
        help="The dtype that the optimizer updates. Default is float32; model keeps each "
        "parameter's own, as mlx_lm.lora does.",
    )
    dtypes = "{float32,bfloat16,float16}"
    add("--compute-dtype", metavar=dtypes, help="The dtype of the forward and backward passes.")
    add("--reduce-dtype", metavar=dtypes, help="The dtype in which ranks sum their gradients.")
    add("--max-grad-norm", metavar="NORM", help="Clip the gradients to this global norm.")
    add("--memory-budget", metavar="SIZE", help="The memory that a rank may use, such as 24GB.")
    add(
        "--timeout",
        metavar="SECONDS",
        help="Stop after this long without progress. Default is 600.",
    )
    add(
        "--units",
        nargs="+",
        metavar="PATTERN",
        help="Paths of the modules whose parameters are gathered together, as glob patterns "
        "such as 'model.layers.*.mlp'.",
    )
    return parser


def parse(
    argv: Sequence[str] | None = None, parser: argparse.ArgumentParser | None = None
) -> SimpleNamespace:
    """The options as `mlx_lm.lora` would see them, and ours. Raises `InputError`.

    `parser` is `build_parser()` with more flags. Their dests are YAML keys too.
    """
    parser = parser or build_parser()
    actions = {a.dest: a for a in parser._actions if a.default is not argparse.SUPPRESS}

    defaults = dict.fromkeys(actions) | lora.CONFIG_DEFAULTS | DEFAULTS
    defaults |= {key: a.default for key, a in actions.items() if a.default is not None}
    rules: dict[str, Rule] = {}
    for key, default in defaults.items():
        rule = RULES.get(key) or (
            rule_for_flag(actions[key]) if key in actions else values.anything
        )
        rules[key] = values.optional(rule) if default is None else rule
        if isinstance(default, str):  # As argparse does, for a default such as "24GB".
            defaults[key] = rule(Value(default, key))

    flags = {}
    for key, given in _read_flags(parser, argv, list(actions)).items():
        if key in RULES and actions[key].nargs != 0:
            given = rules[key](_flag_value(given, actions[key].option_strings[-1]))
        flags[key] = given

    file = {}
    if flags.get("config"):
        file = values.section(rules | UNLISTED, hints=HINTS)(read_config(Path(flags["config"])))
    return SimpleNamespace(**copy.deepcopy(defaults) | file | flags)


def check_train_or_test(args: SimpleNamespace) -> None:
    if not (args.train or args.test):
        raise InputError(
            "nothing to do; pass --train or --test, or set 'train: true' in the config"
        )


def check_model(model: str) -> None:
    """mlx-lm takes any path that does not exist for a Hub repository."""
    if os.path.exists(model):
        if not os.path.isfile(os.path.join(model, "config.json")):
            raise InputError(f"--model: {model} holds no config.json; name the model's folder")
    elif not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model):
        raise InputError(
            f"--model: there is no folder {os.path.abspath(model)}; check the path, or name a "
            "Hugging Face model as owner/name"
        )


def check_adapters(args: SimpleNamespace) -> None:
    """The files that every rank reads once the model is loaded."""
    if args.train and args.resume_adapter_file and not os.path.isfile(args.resume_adapter_file):
        raise InputError(
            f"--resume-adapter-file: there is no file {args.resume_adapter_file}; copy it to "
            "every machine"
        )
    config = os.path.join(args.adapter_path, "adapter_config.json")
    if not args.train and args.adapter_path and not os.path.isfile(config):
        raise InputError(
            f"--adapter-path: {args.adapter_path} holds no adapter_config.json; copy the output "
            "folder to every machine, or pass --adapter-path '' to test the base model"
        )


def check_batch_size(batch_size: int, ranks: int) -> None:
    """The batch is split over the ranks, so they must divide it."""
    if batch_size % ranks:
        below = batch_size - batch_size % ranks
        sizes = f"{below} or {below + ranks}" if below else str(ranks)
        raise InputError(
            f"batch_size {batch_size} cannot be split evenly over {ranks} ranks; use {sizes}"
        )


def optimizer_keywords(args: SimpleNamespace) -> dict[str, Any]:
    """The keywords of `ShardedOptimizer`."""

    def dtype(name: str | None) -> Any:
        return name if name in (None, "model") else getattr(mx, str(name))

    return {
        "stage": args.zero_stage,
        "units": args.units,
        "master_dtype": dtype(args.master_dtype),
        "compute_dtype": dtype(args.compute_dtype),
        "reduce_dtype": dtype(args.reduce_dtype),
        "max_grad_norm": args.max_grad_norm,
        "memory_budget": args.memory_budget,
        "timeout": args.timeout,
    }


def parse_size(size: str | float) -> int:
    """Bytes, from "24GB" (10^9 each), "1.5GiB" (2^30 each) or a number."""
    return values.size(Value(str(size), "size"))


def _flag_value(given: Any, flag: str) -> Value:
    if isinstance(given, list) and len(given) > 1:
        return Value([Value(str(item), flag) for item in given], flag)
    return Value(str(given[0] if isinstance(given, list) else given), flag)


def _read_flags(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None, dests: list[str]
) -> dict[str, Any]:
    """Only the flags that were given, so that no flag's default hides a YAML value."""
    words = list(sys.argv[1:] if argv is None else argv)
    for word, following in zip(words, [*words[1:], "-"]):
        # mlx_lm.lora takes --resume as short for --resume-adapter-file.
        if word.startswith("--resume=") or (word == "--resume" and not following.startswith("-")):
            raise InputError(f"--resume {RESUME_TAKES_NO_FILE}")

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
    if (key := name.replace("-", "_")) in RULES | UNLISTED and name not in known:
        return f"unknown flag {quote(flag)}; {key!r} can be set only in the --config file"
    match = nearest(OTHER_NAMES.get(key, name).replace("_", "-"), known)
    return f"unknown flag {quote(flag)}; " + (f"did you mean --{match}?" if match else "see --help")
