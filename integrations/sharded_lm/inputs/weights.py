"""Files of trained weights: each is loaded whole, or refused."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.nn import Module
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers

from sharded_lm.compat.adapters import adapters_of
from sharded_lm.inputs import peft
from sharded_lm.inputs.errors import InputError
from sharded_optim.integration import warn

CONFIG, WEIGHTS = "adapter_config.json", "adapters.safetensors"
Weights = Mapping[str, mx.array]


def read_weights(file: Path, flag: str) -> dict[str, mx.array]:
    """Lazily. MLX checks the header against the file's length."""
    try:
        weights: Any = mx.load(str(file))
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"{flag}: cannot read {file} ({error}); copy it again, or use another save of its run"
        ) from None
    if not isinstance(weights, dict) or not weights:
        raise InputError(f"{flag}: {file} holds no named weights; name a file that a run saved")
    return weights


def weights_file(folder: str | Path) -> Path:
    """That of a run's folder, or of one that PEFT wrote."""
    return Path(folder, peft.WEIGHTS if peft.holds_adapters(Path(folder)) else WEIGHTS)


def start_file(start: str) -> Path:
    """The file that `--resume-adapter-file` names. For PEFT's, it may name the folder."""
    if peft.holds_adapters(Path(start)):
        return _checked_file(start, "--resume-adapter-file")
    if Path(start).is_dir():
        raise InputError(
            f"--resume-adapter-file: {start} is a folder, and not PEFT's; name a file in it, such "
            f"as {WEIGHTS}"
        )
    if not Path(start).is_file():
        raise InputError(
            f"--resume-adapter-file: there is no file {start}; copy it to every machine"
        )
    return Path(start)


def load_start(model: Module, start: str) -> None:
    """`--resume-adapter-file`, into a model that is set up for training.

    mlx-lm passes over names that it does not know, and takes any shape.
    """
    flag, file = "--resume-adapter-file", start_file(start)
    where, weights = f"{flag}: {file}", read_weights(file, flag)
    if file.name == peft.WEIGHTS:
        weights = peft.read(model, file, weights, flag).as_start_of(model)
    if any(f"{path}.weight" in weights for path in adapters_of(model)):
        raise InputError(
            f"{where} holds merged layers or a full tune's, and this run needs their adapters; "
            "give a numbered file of a LoRA run, use --resume in place of this flag, or fuse the "
            "file into its model and train that"
        )
    fix = "use the model, fine_tune_type, num_layers and lora_parameters that it was trained with"
    _check_fit(weights, _by_name(model.parameters()), where, fix)
    trained = _by_name(model.trainable_parameters())
    if frozen := weights.keys() - trained.keys():
        raise InputError(
            f"{where} holds {_some(frozen)}, which this run does not train and so would not save; "
            "use the num_layers and --trainable that it was trained with, or fuse the file into "
            "its model and train that"
        )
    if fresh := trained.keys() - weights.keys():
        warn(f"{file} lacks {_some(fresh)}, which will start as in a new run.")
    _compare_scales(model, file)
    model.load_weights(list(weights.items()), strict=False)


def check_adapter_folder(folder: str) -> Path:
    """Returns the file of its weights."""
    return _checked_file(folder, "--adapter-path")


def _checked_file(folder: str, flag: str) -> Path:
    file = weights_file(folder)
    if not Path(folder, CONFIG).is_file():
        raise InputError(f"{flag}: {folder} holds no {CONFIG}; name a run's folder")
    if file.is_file():
        return file
    if file.name == peft.WEIGHTS:
        raise InputError(
            f"{flag}: {folder} holds no {file.name}; load it in peft, and save it again with "
            "safe_serialization=True"
        )
    raise InputError(
        f"{flag}: {folder} holds no {WEIGHTS}; wait for its run to save, or copy the whole folder"
    )


def load_adapters(model: Module, folder: str) -> Weights:
    """A run's folder as `mlx_lm.load` reads it, or PEFT's. Returns the tensors of its file."""
    flag, file = "--adapter-path", check_adapter_folder(folder)
    where, stored = f"{flag}: {file}", read_weights(file, flag)
    if file.name == peft.WEIGHTS:
        weights = peft.read(model, file, stored, flag).added_to(model)
    else:
        weights = stored
        _add_adapters(model, Path(folder, CONFIG))
    fix = f"use the model that it was trained on, and the {CONFIG} of its own run"
    _check_fit(weights, _by_name(model.parameters()), where, fix)
    # An adapter that is absent changes nothing, but a part of one gives another model.
    for path, adapter in adapters_of(model).items():
        arrays = {key: adapter[key] for key in ("lora_a", "lora_b", "m") if key in adapter}
        names = {f"{path}.{name}" for name in _by_name(arrays)}
        missing = names - weights.keys()
        if missing and missing != names:
            raise InputError(f"{where} lacks {_some(missing)}; {fix}")
    model.load_weights(list(weights.items()), strict=False)
    return stored


def _add_adapters(model: Module, config: Path) -> None:
    try:
        settings = json.loads(config.read_bytes())
        kind = settings.get("fine_tune_type", "lora")
        if kind != "full":
            layers, parameters = settings["num_layers"], settings["lora_parameters"]
            linear_to_lora_layers(model, layers, parameters, use_dora=kind == "dora")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"--adapter-path: {config} does not describe adapters for this model ({error!r}); use "
            "the one that mlx-lm or sharded_lm wrote with the weights"
        ) from None


def _check_fit(weights: Weights, parameters: Weights, where: str, fix: str) -> None:
    if unknown := weights.keys() - parameters.keys():
        raise InputError(f"{where} holds {_some(unknown)}, for which there is no place; {fix}")
    for name, theirs in sorted(weights.items()):
        ours = parameters[name]
        if theirs.shape != ours.shape:
            raise InputError(
                f"{where} has {name} of shape {theirs.shape}, where {ours.shape} is needed; {fix}"
            )
        both_float = all(mx.issubdtype(array.dtype, mx.floating) for array in (theirs, ours))
        if theirs.dtype != ours.dtype and not both_float:
            raise InputError(
                f"{where} has {name} as {theirs.dtype}, where {ours.dtype} is needed; {fix}"
            )


def _compare_scales(model: Module, file: Path) -> None:
    """The scale multiplies what the adapters learnt, and is not in their file."""
    try:
        then = float(json.loads(file.with_name(CONFIG).read_bytes())["lora_parameters"]["scale"])
    except (OSError, ValueError, KeyError, TypeError):
        return
    for now in {adapter.scale for adapter in adapters_of(model).values()} - {then}:
        warn(
            f"The {CONFIG} beside {file} has the scale {then:g}, and this run has {now:g}, so it "
            "starts from another model than that run ended with. Set lora_parameters.scale."
        )


def _by_name(tree: Any) -> dict[str, mx.array]:
    return dict(tree_flatten(tree))


def _some(names: Collection[str]) -> str:
    if len(names) == 1:
        return min(names)
    return f"{min(names)} and {len(names) - 1} more"
