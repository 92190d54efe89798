"""The type and range of each of mlx-lm's options, and how to read one of ours."""

import argparse
import difflib
import inspect
import re
import typing
from collections.abc import Callable, Collection
from typing import Any

import mlx.optimizers as optim
from mlx_lm.lora import CONFIG_DEFAULTS
from mlx_lm.tuner.callbacks import SUPPORT_CALLBACK

from sharded_lm.inputs import values
from sharded_lm.inputs.values import (
    Rule,
    Value,
    at_least,
    choice,
    integer,
    list_of,
    number,
    section,
)
from sharded_optim.integration import declared

_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_FEATURES = dict.fromkeys(
    ("text_feature", "prompt_feature", "completion_feature", "chat_feature"), values.text
)

_not_negative = number("a number, 0 or more", lambda x: x >= 0)
_NEVER = 2**62
# Only a key this much like one of ours is taken for a misspelling of it.
_NEAR_MISS = 0.84


def _layers(value: Value) -> int:
    if not (count := integer()(value)):
        value.remark("0 trains every layer, as in mlx_lm.lora; write -1 for that")
    return count


def _iters(value: Value) -> int:
    if (count := integer()(value)) <= 0:
        value.remark("no step is made, so the weights are saved untrained, as in mlx_lm.lora")
    return count


def _period(value: Value) -> int:
    """mlx-lm only takes remainders by it."""
    if value.word == ".inf":
        return _NEVER
    return abs(integer("a whole number, 1 or more", bool)(value))


def _is_off(value: Value) -> bool:
    """mlx-lm skips a section that is false or empty."""
    return value.word == "false" or not value.content


def _pair(value: Value) -> list[float]:
    if not isinstance(value.content, list) or len(value.content) != 2:
        raise value.expected("two numbers in brackets, such as [0.9, 0.99]")
    return list_of(_not_negative)(value)


def _parameter_rules(function: Callable[..., Any]) -> dict[str, Rule]:
    """Rules for an MLX optimizer's or schedule's parameters, from its type hints."""
    by_type: dict[Any, Rule] = {
        bool: values.boolean,
        int: at_least(1),
        float: _not_negative,
        float | None: _not_negative,
    }
    rules: dict[str, Rule] = {}
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        hint = parameter.annotation
        if typing.get_origin(hint) in (list, tuple) and set(typing.get_args(hint)) == {float}:
            rules[name] = _pair
        elif hint is float and isinstance(parameter.default, float) and parameter.default < 0:
            rules[name] = number()
        else:
            rules[name] = by_type.get(hint, values.anything)
    return rules


def _optimizer_config(value: Value) -> dict[str, Any]:
    classes = {name.lower(): c for name, c in vars(optim).items() if inspect.isclass(c)}
    defaults: Any = CONFIG_DEFAULTS["optimizer_config"]
    rules: dict[str, Rule] = {}
    for name in defaults:
        settings = _parameter_rules(classes[name])
        del settings["learning_rate"]
        hints = {"learning_rate": "set it at the top level"}
        rules[name] = section(settings, hints=hints, refuses=lambda *_: True)
    hints = dict.fromkeys(("weight_decay", "betas", "eps"), "indent it under the optimizer's name")
    return {name: {} for name in defaults} | section(rules, hints=hints)(value)


def _lr_schedule(value: Value) -> dict[str, Any] | None:
    if _is_off(value):
        return None
    schedules = {
        name: function
        for name, function in inspect.getmembers(optim.schedulers, inspect.isfunction)
        if not name.startswith("_") and name != "join_schedules"  # It takes functions.
    }
    rules: dict[str, Rule] = {
        "name": choice(schedules),
        "arguments": list_of(lambda item: item),  # Read below, once the schedule is known.
        "warmup": lambda item: 0 if item.word == "false" else at_least(0)(item),
        "warmup_init": _not_negative,
    }
    found = section(rules, required=("name", "arguments"))(value)
    if not found.keys() >= {"name", "arguments"}:
        return None  # The findings hold the error.
    schedule, arguments = schedules[found["name"]], found["arguments"]
    parameters = _parameter_rules(schedule)
    try:
        inspect.signature(schedule).bind(*arguments)
    except TypeError as error:
        fix = f"{found['name']} takes [{', '.join(parameters)}]"
        raise arguments[0].error(f"{error}; {fix}") from None
    return found | {"arguments": [rule(a) for rule, a in zip(parameters.values(), arguments)]}


def _lora_parameters(value: Value) -> dict[str, Any]:
    rules: dict[str, Rule] = {
        "rank": at_least(1),
        "scale": number(),
        "dropout": number("a number from 0 to below 1", lambda x: 0 <= x < 1),
        "keys": values.optional(values.names),
    }
    hints = dict.fromkeys(("alpha", "lora_alpha"), "mlx-lm reads 'scale', which is alpha / rank")
    hints |= {"r": "did you mean 'rank'?", "target_modules": "did you mean 'keys'?"}
    # mlx-lm needs all three numbers. A default must not stand in for one that was misnamed.
    whole = isinstance(value.content, dict) and value.content.keys() >= {"rank", "scale", "dropout"}
    if isinstance(value.content, dict) and "scale" not in value.content:
        hints |= dict.fromkeys(("alpha", "lora_alpha"), "add 'scale', which is alpha / rank")
    defaults: Any = CONFIG_DEFAULTS["lora_parameters"]
    return {**defaults, **section(rules, hints=hints, refuses=lambda *_: not whole)(value)}


def _hf_dataset(value: Value) -> Any:
    def loader_keywords(value: Value) -> Any:
        if not isinstance(value.content, dict):
            raise value.expected("'key: value' lines")
        return values.anything(value)

    rules: dict[str, Rule] = {
        **dict.fromkeys(("path", "train_split", "valid_split", "test_split"), values.text),
        **_FEATURES,
        "config": loader_keywords,
    }
    hints = {"name": "name the dataset with 'path'", "mask_prompt": "set it at the top level"}

    def one(item: Value) -> Any:
        if isinstance(item.content, dict) and "name" in item.content and "path" not in item.content:
            raise item.error(hints["name"])
        return section(rules, required=("path",), hints=hints)(item)

    if _is_off(value):
        return None
    return list_of(one)(value) if isinstance(value.content, list) else one(value)


def _report_to(value: Value) -> str:
    service = choice(SUPPORT_CALLBACK)
    return ",".join(service(Value(name, value.where)) for name in values.names(value))


def or_off(rule: Rule, off: Any) -> Rule:
    """Other trainers have a key of this name, and these spellings to turn it off."""
    return lambda value: off if value.word in ("0", "0.0", "false", "no", "off") else rule(value)


def read_resume(value: Value) -> bool:
    if "/" in value.word or "." in value.word:
        raise value.error(
            "continues from the last checkpoint and takes no file; "
            "to start from a weights file, use --resume-adapter-file"
        )
    return values.boolean(value)


def _shares(value: Value) -> list[float]:
    """`1,3`, `1:3` or a list. A size, as in `16GB,64GB`, counts as its bytes."""
    words = [w for item in list_of(values.text)(value) for w in re.split("[,:]", item) if w.strip()]
    positive = number("a number above 0 for each rank, such as 1,3", lambda x: x > 0)
    items = (Value(word, value.where) for word in words or [""])
    return [positive_size(item) if item.word.endswith("b") else positive(item) for item in items]


def positive_size(value: Value) -> int:
    if budget := values.size(value):
        return budget
    raise value.expected("a size above 0, such as 24GB")


# Keys that mlx-lm reads only if they are present: they have neither a flag nor a default.
UNLISTED: dict[str, Rule] = {**_FEATURES, "hf_dataset": values.optional(_hf_dataset)}

# An option that is not here is read as its flag is: see `rule_for_flag`.
RULES: dict[str, Rule] = {
    **dict.fromkeys(
        ("model", "data", "adapter_path", "resume_adapter_file", "config"), values.path
    ),
    **dict.fromkeys(("batch_size", "grad_accumulation_steps"), at_least(1)),
    **dict.fromkeys(("steps_per_report", "save_every"), _period),
    "steps_per_eval": lambda value: _NEVER if value.word == "0" else _period(value),
    "iters": _iters,
    "num_layers": _layers,
    **dict.fromkeys(("val_batches", "test_batches"), integer("a whole number, or -1 for all")),
    "max_seq_length": at_least(2),
    "seed": integer("a whole number from 0 to 4294967295", lambda n: 0 <= n < 2**32),
    "learning_rate": number(),
    "clear_cache_threshold": values.size,
    "report_to": _report_to,
    "optimizer_config": _optimizer_config,
    "lr_schedule": _lr_schedule,
    "lora_parameters": _lora_parameters,
}

# Names that people try, too far from the real ones to count as misspellings.
OTHER_NAMES = {"lora_layers": "num_layers", "lr": "learning_rate", "stage": "zero_stage"}
OTHER_NAMES |= dict.fromkeys(("grad_clip", "clip_grad_norm", "gradient_clipping"), "max_grad_norm")
OTHER_NAMES |= dict.fromkeys(("n_epochs", "num_epochs", "num_train_epochs"), "epochs")
OTHER_NAMES |= {"max_steps": "iters", "output_dir": "adapter_path", "wandb": "report_to"}
HINTS = {
    **{wrong: f"did you mean {right!r}?" for wrong, right in OTHER_NAMES.items()},
    **dict.fromkeys(("rank", "scale", "dropout", "keys"), "indent it under 'lora_parameters'"),
    **dict.fromkeys(("lora_rank", "lora_scale", "lora_dropout"), "set it in 'lora_parameters'"),
    **dict.fromkeys(
        ("alpha", "lora_alpha"), "set 'scale', which is alpha / rank, in 'lora_parameters'"
    ),
    "use_dora": "did you mean 'fine_tune_type: dora'?",
    "weight_decay": "set it in 'optimizer_config', under the optimizer's name",
    "warmup_steps": "set 'warmup' in 'lr_schedule'",
}


def misses(ours: Collection[str], key: str, value: Value) -> bool:
    """Whether an unknown key is a near miss of one of `ours`, and so cannot be meant for mlx-lm."""
    if key == "stage":  # Other trainers have a key of this name, with other values.
        return value.word in ("0", "1", "2", "3", "auto")
    shuffled = any(sorted(key) == sorted(name) for name in ours)
    close = difflib.get_close_matches(key[:100], ours, 1, _NEAR_MISS)
    return key not in HINTS and bool(shuffled or close)


def unused(args: Any) -> list[str]:
    """The keys that mlx-lm would not read in this run."""
    keys = [f"optimizer_config.{name}" for name in args.optimizer_config if name != args.optimizer]
    unread = {"lora_parameters": args.fine_tune_type == "full", "test_batches": not args.test}
    unread |= {"learning_rate": args.lr_schedule, "project_name": not args.report_to}
    unread |= dict.fromkeys(("data", *_FEATURES), getattr(args, "hf_dataset", None))
    return keys + [key for key, is_unread in unread.items() if is_unread]


def rule_for_option(option: declared.Option) -> Rule:
    """Reads the text of one of our own options."""
    kinds = declared.Values
    if isinstance(option.values, kinds):
        others: dict[Any, Rule] = {kinds.SIZE: positive_size, kinds.COUNT: at_least(0)}
        others |= {kinds.PATTERN: values.names, kinds.SWITCH: values.boolean}
        others |= {kinds.PATH: values.path, kinds.SHARES: _shares}
        return others.get(option.values, number(option.values.value, option.accepts))
    words = list(map(declared.as_text, option.values))
    if not any(isinstance(word, int) for word in words):
        return choice(words, **{short: w for short, w in _SHORT_DTYPES.items() if w in words})
    whole = integer(declared.allowed(option).replace("'", ""), words.__contains__)
    return lambda value: value.word if value.word in words else whole(value)


def rule_for_flag(action: argparse.Action) -> Rule:
    """Reads a YAML value as argparse reads the flag, so a new flag is a key with no work here."""
    if action.nargs == 0:
        if isinstance(action, argparse._CountAction):
            return at_least(0)
        return values.boolean

    def item(value: Value) -> Any:
        if action.choices and action.type in (None, str):
            return choice(action.choices)(value)
        found: Any
        if action.type is int:
            found = integer()(value)
        elif action.type is float:
            found = number()(value)
        else:
            found = values.text(value)
            try:
                found = action.type(found) if callable(action.type) else found
            except (ValueError, TypeError, argparse.ArgumentTypeError) as error:
                raise value.error(str(error)) from None
        if action.choices and found not in action.choices:
            raise value.expected(f"one of {', '.join(map(str, action.choices))}")
        return found

    many = action.nargs not in (None, "?") or isinstance(action, argparse._AppendAction)
    return list_of(item) if many else item
