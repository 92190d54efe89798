"""The commands' options: flags over a YAML file over defaults."""

import argparse
import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from mlx_lm import lora

from sharded_lm.inputs import rules, sections, values
from sharded_lm.inputs.config_file import read_config
from sharded_lm.inputs.errors import InputError
from sharded_lm.inputs.findings import Findings
from sharded_lm.inputs.flags import read_flags
from sharded_lm.inputs.values import Rule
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
    None, declared.Values.SHARES, "Each rank's part of the work, if not by its measured speed"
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
OPTIONS["objective"] = declared.Option(
    "sft", ("sft", "dpo"), "Learn the rows' targets, or to prefer chosen answers to rejected ones"
)
OPTIONS["dpo_beta"] = declared.Option(
    0.1, declared.Values.NUMBER, "How closely DPO holds the model to its starting weights"
)
DEFAULTS = {name: declared.as_text(option.default) for name, option in OPTIONS.items()}
_RULES = rules.RULES | {name: rules.rule_for_option(option) for name, option in OPTIONS.items()}
_RULES["resume"] = rules.read_resume
_RULES["offload"] = rules.or_off(_RULES["offload"], "none")
_RULES["max_grad_norm"] = rules.or_off(_RULES["max_grad_norm"], None)


def build_parser() -> argparse.ArgumentParser:
    """`mlx_lm.lora`'s parser with our flags added."""
    parser: argparse.ArgumentParser = lora.build_parser()
    parser.description = "LoRA, DoRA or full fine-tuning, sharded over the ranks with ZeRO."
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


def parse(argv: Sequence[str] | None = None) -> SimpleNamespace:
    """The options as `mlx_lm.lora` would see them, and ours. Raises `InputError`."""
    args, _, findings = read(argv)
    findings.report()
    return args


def read(
    argv: Sequence[str] | None,
    parser: argparse.ArgumentParser | None = None,
    more: Mapping[str, Rule] = {},
) -> tuple[SimpleNamespace, set[str], Findings]:
    """`parse`, the keys that were given, and the findings. A wrong key has its default.

    `parser` is `build_parser()` with a flag added for each of `more`, which are YAML keys too.
    """
    findings, flags = Findings(), {}
    defaults = dict.fromkeys(more) | lora.CONFIG_DEFAULTS | DEFAULTS
    readers = {
        key: values.optional(rule) if defaults[key] is None else rule
        for key, rule in {**_RULES, **more}.items()
    }
    for key, written in read_flags(parser or build_parser(), argv).items():
        if isinstance(written, list) and len(written) == 1:
            (written,) = written
        try:
            flags[key] = values.read(readers[key], written, f"--{key.replace('_', '-')}")
        except InputError as error:
            findings.errors.append((f"--{key}", error))

    file = _read_file(Path(flags["config"]), readers, findings) if flags.get("config") else {}
    args = SimpleNamespace(**copy.deepcopy(defaults) | file | flags)
    given = {*file, *flags}
    findings.excuse([*rules.unused(args), *flags])
    _settle_length(args, given, flags, findings)
    if args.num_layers == 0:
        findings.remark("num_layers", "0 trains every layer, as in mlx_lm.lora; write -1 for that")
    return args, given, findings


def _read_file(path: Path, readers: Mapping[str, Rule], findings: Findings) -> Any:
    ours = readers.keys() - lora.CONFIG_DEFAULTS.keys()
    top = sections.Section(
        {**readers, **rules.FILE_ONLY},
        refuses=partial(rules.misses, ours),
        hints=rules.HINTS,
        ours=ours,
    )
    return sections.read(top, read_config(path, findings), str(path), findings)


def _settle_length(
    args: SimpleNamespace, given: set[str], flags: Mapping[str, Any], findings: Findings
) -> None:
    """`iters` beats a config's `epochs`, which mlx-lm would ignore."""
    if "iters" not in given:
        return
    findings.excuse(["epochs"])
    if flags.get("epochs") and "iters" in flags:
        findings.errors.append(("epochs", InputError("--epochs replaces --iters; give only one")))
    elif args.epochs and "epochs" not in flags:
        args.epochs, findings.ignored["epochs"] = None, "'iters' is set"
    if args.iters <= 0:
        remark = "no step is made, so the weights are saved untrained, as in mlx_lm.lora"
        findings.remark("iters", remark)


def optimizer_keywords(args: SimpleNamespace) -> Any:
    """The keywords of `ShardedOptimizer`."""
    keywords = {}
    for name, option in declared.OPTIONS.items():
        given = getattr(args, "zero_stage" if name == "stage" else name)
        choices = option.values if isinstance(option.values, tuple) else ()
        keywords[name] = next((c for c in choices if declared.as_text(c) == given), given)
    return keywords
