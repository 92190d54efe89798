"""The table of mlx-lm's options, with the type and range of each, and how to read one of ours."""

import difflib
import inspect
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any

import mlx.optimizers as optim
from mlx_lm.lora import CONFIG_DEFAULTS
from mlx_lm.tuner.callbacks import SUPPORT_CALLBACK

from sharded_lm.inputs import values
from sharded_lm.inputs.errors import InputError
from sharded_lm.inputs.sections import Section
from sharded_lm.inputs.values import (
    Rule,
    at_least,
    choice,
    expected,
    integer,
    list_of,
    number,
    positive_size,
    word,
)
from sharded_optim.integration import declared

_DEFAULTS: Any = CONFIG_DEFAULTS
_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_FEATURES = dict.fromkeys(
    ("text_feature", "prompt_feature", "completion_feature", "chat_feature"), values.text
)
_OPTIMIZERS = {name.lower(): kind for name, kind in inspect.getmembers(optim, inspect.isclass)}
_SCHEDULES = {
    name: function
    for name, function in inspect.getmembers(optim.schedulers, inspect.isfunction)
    if not name.startswith("_") and name != "join_schedules"  # It takes functions.
}
_NEVER = 2**62
# Only a key this much like one of ours is taken for a misspelling of it.
_NEAR_MISS = 0.84

_not_negative = number("a number, 0 or more", lambda x: x >= 0)


def _period(written: Any) -> int:
    """mlx-lm only takes remainders by it."""
    if word(written) == ".inf":
        return _NEVER
    return abs(integer("a whole number, 1 or more", bool)(written))


def _pair(written: Any) -> list[float]:
    if not isinstance(written, list) or len(written) != 2:
        raise expected("two numbers in brackets, such as [0.9, 0.99]", written)
    return list_of(_not_negative)(written)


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


def _optimizer_section(name: str) -> Section:
    rules = _parameter_rules(_OPTIMIZERS[name])
    del rules["learning_rate"]
    hints = {"learning_rate": "set it at the top level"}
    return Section(rules, refuses=lambda *_: True, hints=hints)


def _with_typed_arguments(found: dict[str, Any]) -> dict[str, Any]:
    schedule, arguments = _SCHEDULES[found["name"]], found["arguments"]
    rules = _parameter_rules(schedule)
    try:
        inspect.signature(schedule).bind(*arguments)
    except TypeError as error:
        raise InputError(f"{error}; {found['name']} takes [{', '.join(rules)}]") from None
    typed = [values.read(rules[name], item, name) for name, item in zip(rules, arguments)]
    return found | {"arguments": typed}


def _keywords(written: Any) -> Any:
    if not isinstance(written, dict):
        raise expected("'key: value' lines", written)
    return values.anything(written)


def or_off(rule: Rule, off: Any) -> Rule:
    """Other trainers have a key of this name, and these spellings to turn it off."""
    spellings = ("0", "0.0", "false", "no", "off")
    return lambda written: off if word(written) in spellings else rule(written)


def read_resume(written: Any) -> bool:
    if "/" in word(written) or "." in word(written):
        raise InputError(
            "continues from the last checkpoint and takes no file; "
            "to start from a weights file, use --resume-adapter-file"
        )
    return values.boolean(written)


def _shares(written: Any) -> list[float]:
    """`1,3`, `1:3` or a list. A size, as in `16GB,64GB`, counts as its bytes."""
    shares = values.parts(written, "[,:]")
    positive = number("a number above 0 for each rank, such as 1,3", lambda x: x > 0)
    return [positive_size(one) if word(one).endswith("b") else positive(one) for one in shares]


# mlx-lm's options that have a flag.
RULES: dict[str, Rule] = {
    **dict.fromkeys(
        ("train", "test", "mask_prompt", "grad_checkpoint", "trust_remote_code"), values.boolean
    ),
    "fine_tune_type": choice(("lora", "dora", "full")),
    "optimizer": choice(_DEFAULTS["optimizer_config"]),
    "project_name": values.text,
    **dict.fromkeys(
        ("model", "data", "adapter_path", "resume_adapter_file", "config"), values.path
    ),
    **dict.fromkeys(("batch_size", "grad_accumulation_steps"), at_least(1)),
    **dict.fromkeys(("steps_per_report", "save_every"), _period),
    "steps_per_eval": lambda written: _NEVER if word(written) == "0" else _period(written),
    **dict.fromkeys(("iters", "num_layers"), integer()),
    **dict.fromkeys(("val_batches", "test_batches"), integer("a whole number, or -1 for all")),
    "max_seq_length": at_least(2),
    "seed": integer("a whole number from 0 to 4294967295", lambda n: 0 <= n < 2**32),
    "learning_rate": number(),
    "clear_cache_threshold": values.size,
    "report_to": lambda written: ",".join(map(choice(SUPPORT_CALLBACK), values.names(written))),
}

# The keys that have no flag.
FILE_ONLY: dict[str, Rule | Section] = {
    "optimizer_config": Section(
        {name: _optimizer_section(name) for name in _DEFAULTS["optimizer_config"]},
        defaults=_DEFAULTS["optimizer_config"],
        hints=dict.fromkeys(
            ("weight_decay", "betas", "eps"), "indent it under the optimizer's name"
        ),
    ),
    "lr_schedule": Section(
        {
            "name": choice(_SCHEDULES),
            "arguments": list_of(lambda written: written),
            "warmup": or_off(at_least(0), 0),
            "warmup_init": _not_negative,
        },
        required=("name", "arguments"),
        finish=_with_typed_arguments,
        may_be_off=True,
    ),
    "lora_parameters": Section(
        {
            "rank": at_least(1),
            "scale": number(),
            "dropout": number("a number from 0 to below 1", lambda x: 0 <= x < 1),
            "keys": values.optional(values.names),
        },
        defaults=_DEFAULTS["lora_parameters"],
        # mlx-lm needs all three numbers. A default must not stand in for one that was misnamed.
        refuses=lambda _, section: not section.keys() >= {"rank", "scale", "dropout"},
        hints={
            **dict.fromkeys(("alpha", "lora_alpha"), "use 'scale', which is alpha / rank"),
            "r": "did you mean 'rank'?",
            "target_modules": "did you mean 'keys'?",
        },
    ),
    "hf_dataset": Section(
        {
            **dict.fromkeys(("path", "train_split", "valid_split", "test_split"), values.text),
            **_FEATURES,
            "config": _keywords,
        },
        required=("path",),
        refuses=lambda key, section: key == "name" and "path" not in section,
        hints={"name": "name the dataset with 'path'", "mask_prompt": "set it at the top level"},
        may_be_off=True,
        may_be_list=True,
    ),
    **_FEATURES,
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


def misses(ours: Collection[str], key: str, section: Mapping[str, Any]) -> bool:
    """Whether an unknown key is a near miss of one of `ours`, and so cannot be meant for mlx-lm."""
    if key == "stage":  # Other trainers have a key of this name, with other values.
        return word(section[key]) in ("0", "1", "2", "3", "auto")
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
    return lambda written: word(written) if word(written) in words else whole(written)
