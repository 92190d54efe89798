"""Adapters that PEFT wrote, under the names and in the layouts of mlx-lm's."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.nn import Module
from mlx_lm.tuner.utils import linear_to_lora_layers

from sharded_lm.compat.adapters import adapters_of, base_key
from sharded_lm.compat.hugging_face import ARCHITECTURES, STACK, Architecture, is_tied, type_of
from sharded_lm.inputs.errors import InputError
from sharded_lm.inputs.peft_config import MERGE_IN_PEFT, PeftConfig, read_config

CONFIG, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."

_TENSOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
_ONE_EXPERT = re.compile(r"(.+)\.experts\.(\d+)\.(\w+)")
# transformers 5 holds a block's experts in two parameters, and PEFT nests the two adapters.
_ALL_EXPERTS = re.compile(r"(.+)\.experts(\.base_layer)?")
# mlx-lm does not load these parts of a model, and text does not pass through them.
_VISION = re.compile(r"(^|\.)(vision_tower|multi_modal_projector)\.")
_OTHER_MODEL = "use the model that it was trained on"


def holds_adapters(folder: Path) -> bool:
    """mlx-lm's config has the same name, so its keys decide, and else the other files."""
    try:
        return "peft_type" in json.loads((folder / CONFIG).read_bytes())
    except (OSError, ValueError, TypeError):
        return (folder / WEIGHTS).is_file()


def architecture_of(model: Module, what: str, fix: str) -> Architecture:
    if type_of(model) not in ARCHITECTURES:
        raise InputError(
            f"{what} does not know how Hugging Face lays out {type_of(model)}, only "
            f"{', '.join(ARCHITECTURES)}; {fix}"
        )
    return ARCHITECTURES[type_of(model)]


@dataclass(frozen=True)
class Factors:
    """Adds `b @ a` to a matrix, or to each of a stack of them. `b` holds the scale."""

    a: mx.array
    b: mx.array
    magnitude: mx.array | None = None

    @property
    def rank(self) -> int:
        return self.a.shape[-2]


@dataclass
class Adapters:
    """The contents of one file, by the paths of mlx-lm's layers."""

    where: str
    is_dora: bool
    layers: dict[str, Factors] = field(default_factory=dict)
    # Whole weights, such as those of `modules_to_save`.
    others: dict[str, mx.array] = field(default_factory=dict)

    def added_to(self, model: Module) -> dict[str, mx.array]:
        """Gives a plain `model` these adapters, and returns the weights to load into it."""
        for rank in {factors.rank for factors in self.layers.values()}:
            keys = {path for path, factors in self.layers.items() if factors.rank == rank}
            settings = {"rank": rank, "scale": 1.0, "dropout": 0.0, "keys": keys}
            try:
                linear_to_lora_layers(model, 1, settings, use_dora=self.is_dora)
            except ValueError as error:
                raise InputError(f"{self.where}: {error}; {MERGE_IN_PEFT}") from None
        return self._weights_for(adapters_of(model))

    def as_start_of(self, model: Any) -> dict[str, mx.array]:
        """The weights with which the adapters of `model` compute what these do."""
        adapters = adapters_of(model)
        fits = all(
            path in adapters
            and factors.rank <= adapters[path].lora_a.shape[1]
            and self.is_dora == ("m" in adapters[path])
            for path, factors in self.layers.items()
        )
        if not fits:
            raise InputError(
                f"{self.where} has adapters for which this run has no place; set "
                f"{self._settings(len(model.layers))}"
            )
        return self._weights_for(adapters)

    def _settings(self, depth: int) -> str:
        """Those of a run that has a place for every adapter."""
        parts = [re.fullmatch(r"(?:.*\.layers\.(\d+)\.)?(.*)", path) for path in self.layers]
        first = min((int(part[1]) for part in parts if part and part[1]), default=depth - 1)
        keys = ", ".join(sorted({part[2] for part in parts if part}))
        rank = max(factors.rank for factors in self.layers.values())
        return (
            f"fine_tune_type: {'dora' if self.is_dora else 'lora'}, num_layers: {depth - first} "
            f"and lora_parameters: {{rank: {rank}, keys: [{keys}]}}"
        )

    def _weights_for(self, adapters: dict[str, Any]) -> dict[str, mx.array]:
        weights: dict[str, mx.array] = {}
        for path, factors in self.layers.items():
            weights |= {f"{path}.{k}": w for k, w in _laid_out(factors, adapters[path]).items()}
        for name, weight in self.others.items():
            path, _, key = name.rpartition(".")
            inner = f"{path}.{base_key(adapters[path])}" if path in adapters else path
            weights[f"{inner}.{key}"] = weight
        return weights


def _laid_out(factors: Factors, adapter: Any) -> dict[str, mx.array]:
    """For an adapter of any scale, and of this rank or more."""
    a, b = factors.a, factors.b / adapter.scale
    is_stack = a.ndim == 3
    fresh = adapter.lora_a if is_stack else adapter.lora_a.T
    spare = fresh[..., factors.rank :, :]
    if spare.size and spare.shape[-1] == a.shape[-1]:
        # The spare ranks start as in a new run: random in `a`, and zero in `b`.
        a = mx.concatenate([a, spare], axis=-2)
        b = mx.concatenate([b, mx.zeros((*b.shape[:-1], spare.shape[-2]))], axis=-1)
    weights = {"lora_a": a, "lora_b": b} if is_stack else {"lora_a": a.T, "lora_b": b.T}
    return weights if factors.magnitude is None else weights | {"m": factors.magnitude}


def read(model: Module, file: Path, stored: dict[str, mx.array], flag: str) -> Adapters:
    """`stored` are the tensors of `file`."""
    where, config = f"{flag}: {file}", read_config(file.with_name(CONFIG), flag)
    architecture = architecture_of(model, f"{where} is PEFT's, and sharded_lm", MERGE_IN_PEFT)
    found = Adapters(where, config.is_dora)
    by_module: dict[str, dict[str, mx.array]] = defaultdict(dict)
    for name, tensor in stored.items():
        name = name.removeprefix(PREFIX)
        if _VISION.search(name):
            continue
        if is_tied(model) and re.search("embed_tokens|lm_head", name):
            raise InputError(
                f"{where} changes {name}, and in mlx-lm this model's embedding is its head as "
                f"well; {MERGE_IN_PEFT}"
            )
        if match := _TENSOR.fullmatch(name):
            by_module[match[1]][match[2].removeprefix("embedding_")] = tensor.astype(mx.float32)
        else:
            found.others[_our_name(name.replace(".base_layer.", "."), architecture)] = tensor
    try:
        found.layers = _layers(by_module, config, architecture, dict(model.named_modules()))
    except ValueError as error:
        raise InputError(f"{where}: {error}; {_OTHER_MODEL}, and the whole file") from None
    if not found.layers:
        raise InputError(f"{where} has no adapter for the language model; {MERGE_IN_PEFT}")
    if config.is_dora and any(path.endswith("embed_tokens") for path in found.layers):
        raise InputError(
            f"{where} has DoRA on the embedding, which mlx-lm norms otherwise; {MERGE_IN_PEFT}"
        )
    return found


def _our_name(name: str, architecture: Architecture) -> str:
    """transformers has renamed some modules over its releases, and files of all are about."""
    name = name.replace(".mlp.", f".{architecture.mixture}.")
    if not architecture.wrapper:
        return name
    name = re.sub(r"^model\.language_model\.", "model.", name.removeprefix(architecture.wrapper))
    return architecture.wrapper + name


def _layers(
    by_module: dict[str, dict[str, mx.array]],
    config: PeftConfig,
    architecture: Architecture,
    modules: dict[str, Any],
) -> dict[str, Factors]:
    layers: dict[str, Factors] = {}
    experts: dict[str, dict[int, Factors]] = defaultdict(dict)
    our_layers = {theirs: ours for ours, theirs in architecture.expert_layers.items()}

    def layer_at(path: str) -> Any:
        if path not in modules:
            raise ValueError(f"this model has no layer {path}")
        return modules[path]

    for name, tensors in by_module.items():
        _check_whole(name, tensors, config)
        path = _our_name(name, architecture)
        if match := _ALL_EXPERTS.fullmatch(path):
            stack = f"{match[1]}.{STACK}"
            down = layer_at(f"{stack}.down_proj")
            parts = _unstacked(name, tensors, config, down.get("linear", down))
            layers |= {f"{stack}.{layer}": factors for layer, factors in parts.items()}
        elif match := _ONE_EXPERT.fullmatch(path):
            stack = f"{match[1]}.{STACK}.{our_layers.get(match[3], match[3])}"
            experts[stack][int(match[2])] = _scaled(name, tensors, config)
        else:
            layer_at(path)
            layers[path] = _scaled(name, tensors, config)
    for path, found in experts.items():
        if sorted(found) != list(range(layer_at(path).num_experts)):
            raise ValueError(f"{path} needs an adapter for each of its experts")
        each = [found[number] for number in sorted(found)]
        layers[path] = Factors(mx.stack([f.a for f in each]), mx.stack([f.b for f in each]))
    return layers


def _check_whole(name: str, tensors: dict[str, mx.array], config: PeftConfig) -> None:
    needed = {"A", "B", "magnitude_vector"} if config.is_dora else {"A", "B"}
    if odd := needed ^ tensors.keys():
        raise ValueError(f"{name}.lora_{min(odd)} is {'missing' if odd <= needed else 'left over'}")
    a, b = tensors["A"].shape, tensors["B"].shape
    if len(a) != 2 or len(b) != 2 or not 0 < a[0] == b[1]:
        raise ValueError(f"the factors of {name} have the shapes {a} and {b}")


def _scaled(name: str, tensors: dict[str, mx.array], config: PeftConfig) -> Factors:
    a, b = tensors["A"], tensors["B"]
    # In transformers 5 a router is no linear layer, and PEFT adapts its parameter.
    targets = [name, f"{name}.weight"] if name.endswith(".gate") else [name]
    return Factors(a, b * config.scale(targets, len(a)), tensors.get("magnitude_vector"))


def _unstacked(
    name: str, tensors: dict[str, mx.array], config: PeftConfig, down: Any
) -> dict[str, Factors]:
    """An adapter on `gate_up_proj` or `down_proj` of all experts, whose down layer is `down`."""
    count, inner, width = down.num_experts, down.input_dims, down.output_dims
    a = tensors["A"].reshape(count, -1, tensors["A"].shape[1])
    b = tensors["B"].reshape(len(tensors["B"]), -1, count).transpose(2, 0, 1)
    # The tensors' names do not say which parameter it is, but their shapes do.
    parameters = {(width, inner): "down_proj", (2 * inner, width): "gate_up_proj"}
    if not (parameter := parameters.get((b.shape[1], a.shape[2]))):
        raise ValueError(f"{name} does not have the shapes of this model's experts")
    b = b * config.scale([f"{name.removesuffix('.base_layer')}.{parameter}"], a.shape[1])
    if parameter == "down_proj":
        return {"down_proj": Factors(a, b)}
    return {"gate_proj": Factors(a, b[:, :inner]), "up_proj": Factors(a, b[:, inner:])}
