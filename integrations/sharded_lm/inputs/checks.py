"""What the options point to, checked before the model loads."""

import os
import re
from collections.abc import Collection, Sequence
from types import SimpleNamespace

from sharded_lm.inputs.errors import InputError
from sharded_lm.inputs.options import DEFAULTS, OPTIONS
from sharded_lm.inputs.weights import start_file
from sharded_optim.integration import Partition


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
    if args.train and args.resume_adapter_file:
        start_file(args.resume_adapter_file)
    config = os.path.join(args.adapter_path, "adapter_config.json")
    if args.test and not args.train and args.adapter_path and not os.path.isfile(config):
        raise InputError(
            f"--adapter-path: {args.adapter_path} holds no adapter_config.json; copy the output "
            "folder to every machine, or pass --adapter-path '' to test the base model"
        )


def check_batch_size(batch_size: int, ranks: int) -> None:
    """mlx-lm splits a batch evenly over the ranks."""
    if batch_size % ranks:
        below = batch_size - batch_size % ranks
        sizes = f"{below} or {below + ranks}" if below else str(ranks)
        raise InputError(
            f"at stage 0, batch_size {batch_size} cannot be split evenly over {ranks} ranks; use "
            f"{sizes}"
        )


def check_row_shares(shares: Sequence[float] | None, ranks: int) -> None:
    if shares is not None and (not OPTIONS["row_shares"].accepts(shares) or len(shares) != ranks):
        raise InputError(
            f"row_shares needs a number above 0 for each of {ranks} ranks, not {shares}"
        )


def settle_train_on(args: SimpleNamespace, given: Collection[str]) -> None:
    """`mask_prompt` is mlx-lm's name for one value of `train_on`. Make the two agree."""
    if args.objective == "dpo":
        if args.zero_stage == 0:
            raise InputError("objective: dpo needs zero_stage 1, 2 or 3; stage 0 is stock mlx-lm")
        args.train_on, args.mask_prompt = "replies", False  # Those of the two answers.
    if args.mask_prompt and "train_on" not in given:
        args.train_on = "last_reply"
    if args.mask_prompt and args.train_on == "all":
        raise InputError("mask_prompt means train_on: last_reply, and train_on is all; drop one")
    if args.zero_stage == 0 and args.train_on == "replies":
        raise InputError("train_on: replies needs zero_stage 1, 2 or 3; stage 0 is stock mlx-lm")
    args.mask_prompt = args.train_on == "last_reply"


def check_updates(args: SimpleNamespace) -> None:
    if args.train and not args.epochs and 0 < args.iters < args.grad_accumulation_steps:
        raise InputError(
            f"iters counts micro-batches, so {args.iters} of them make no update with "
            f"grad_accumulation_steps {args.grad_accumulation_steps}; raise iters"
        )


def check_stage_zero(args: SimpleNamespace) -> None:
    """These options are off by default, so whoever sets one expects an effect."""
    for name, option in OPTIONS.items() if args.zero_stage == 0 else ():
        ignored = DEFAULTS[name] in (None, False, "none") and name != "epochs"
        if ignored and not option.per_rank and getattr(args, name) != DEFAULTS[name]:
            raise InputError(f"{name} needs zero_stage 1, 2 or 3; stage 0 is stock mlx-lm")


def check_shares(shares: Sequence[float] | None, ranks: int) -> None:
    try:
        Partition.of(ranks, shares)
    except ValueError as error:
        raise InputError(str(error)) from None
