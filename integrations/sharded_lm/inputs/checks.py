"""What the options point to, checked before the model loads."""

import os
import re
from types import SimpleNamespace

from sharded_lm.inputs.errors import InputError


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
