"""`--format peft`: the adapters alone, as peft and llama.cpp's converter read them.

Each expert gets an adapter of its own. That is PEFT's form under transformers 4, which it converts
under transformers 5, and the only one that llama.cpp reads.
"""

import json
import re
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.nn import Module

from sharded_lm.compat.adapters import adapters_of
from sharded_lm.compat.hugging_face import STACK, Architecture, is_tied
from sharded_lm.fusing.as_transformers import checked_architecture
from sharded_lm.fusing.job import Job
from sharded_lm.inputs import peft
from sharded_lm.inputs.errors import InputError
from sharded_lm.inputs.trainable import is_quantized
from sharded_lm.inputs.weights import load_adapters
from sharded_optim.integration import write_lazy

_FLAG = "--format peft"


def write(job: Job, draft: Path) -> list[str]:
    """Returns what the user should be told."""
    if peft.holds_adapters(Path(job.adapter_path)):
        raise InputError(f"{_FLAG}: {job.adapter_path} is in that format already; use it as it is")
    model = job.load_base()[0]
    architecture = checked_architecture(job, model, _FLAG)
    names = set(load_adapters(model, job.adapter_path))
    # Adapters that the file lacks change nothing.
    adapters = {path: a for path, a in adapters_of(model).items() if f"{path}.lora_a" in names}
    if problem := _problem(model, adapters, names):
        raise InputError(f"{_FLAG}: {job.adapter_path} {problem}; use --format transformers")
    tensors: dict[str, mx.array] = {}
    for path, adapter in adapters.items():
        tensors |= _tensors(_their_path(path, architecture), adapter, architecture)
    write_lazy(draft / peft.WEIGHTS, {peft.PREFIX + name: w for name, w in tensors.items()})
    config = _config(adapters, architecture) | {"base_model_name_or_path": job.model}
    (draft / peft.CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True))
    if not any(map(is_quantized, model.modules())):
        return []
    return [
        f"transformers cannot load the quantized {job.model}. Put the adapters on the model that "
        "it was made from, whose weights differ a little, or use --format transformers."
    ]


def _problem(model: Module, adapters: dict[str, Any], names: set[str]) -> str | None:
    """Why peft would not compute what mlx-lm does."""
    if any(name.rpartition(".")[0] not in adapters for name in names):
        return "holds whole weights, from a full tune or from --trainable"
    for path, adapter in adapters.items():
        if "embedding" in adapter and is_tied(model):
            return "adapts an embedding that is also the head, and peft would leave the head out"
        if "m" in adapter and ("embedding" in adapter or path.endswith(".gate")):
            return f"has DoRA on {path}, where peft has none like it"
        stack, _, layer = path.rpartition(".")
        pair = {f"{stack}.gate_proj", f"{stack}.up_proj"}
        if stack.endswith(STACK) and layer != "down_proj" and not pair <= adapters.keys():
            return "adapts only one of the experts' gate_proj and up_proj, which peft joins"
    return None


def _their_path(path: str, architecture: Architecture) -> str:
    """PEFT names modules as the loaded model does, which is not always as its files do."""
    path = path.removeprefix(architecture.wrapper)
    return re.sub(r"^model\.", f"model.{architecture.wrapper}", path)


def _tensors(path: str, adapter: Any, architecture: Architecture) -> dict[str, mx.array]:
    a, b = adapter.lora_a, adapter.lora_b
    if "embedding" in adapter:
        return {f"{path}.lora_embedding_A": a.T, f"{path}.lora_embedding_B": b.T}
    if a.ndim == 3:
        factors = {architecture.expert(path, n): (a[n], b[n]) for n in range(len(a))}
    else:
        factors = {path: (a.T, b.T)}
    # peft saves this name without its last part, and transformers' own loader then misses it.
    tensors = {f"{path}.lora_magnitude_vector.weight": adapter.m} if "m" in adapter else {}
    for name, (first, second) in factors.items():
        tensors |= {f"{name}.lora_A.weight": first, f"{name}.lora_B.weight": second}
    return tensors


def _target(path: str, architecture: Architecture) -> str:
    """Routers and experts have other paths in transformers 4 and 5, and only their ends agree."""
    layer = path.rpartition(".")[2]
    if f".{STACK}." in path or layer == "gate":
        return architecture.expert_layers.get(layer, layer)
    return _their_path(path, architecture)


def _config(adapters: dict[str, Any], architecture: Architecture) -> dict[str, Any]:
    """mlx-lm gives all adapters of a run one rank and one scale."""
    adapter = next(iter(adapters.values()))
    rank = adapter.lora_a.shape[1]
    alpha = float(adapter.scale * rank)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "inference_mode": True,
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        # It acts only in training, and peft refuses it on experts.
        "lora_dropout": 0.0,
        "bias": "none",
        "use_dora": "m" in adapter,
        "target_modules": sorted({_target(path, architecture) for path in adapters}),
    }
