"""The model as training would set it up, from its config and tensor headers. It has no values."""

import json
import struct
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
from mlx_lm import lora, utils
from mlx_lm.tuner.datasets import CacheDataset

from sharded_lm import data
from sharded_lm.errors import InputError
from sharded_lm.reuse import rebound, varied

_SMALL_FILES = ["*.json", "*.py", "*.model", "*.tiktoken", "*.txt", "*.jinja"]
_LARGEST_HEADER = 10**8  # The format's own limit.
_DTYPES = {"BOOL": mx.bool_, "BF16": mx.bfloat16, "F16": mx.float16, "F32": mx.float32}
_DTYPES |= {f"I{bits}": getattr(mx, f"int{bits}") for bits in (8, 16, 32, 64)}
_DTYPES |= {f"U{bits}": getattr(mx, f"uint{bits}") for bits in (8, 16, 32, 64)}
_DTYPES |= {"F8_E4M3": mx.uint8, "F8_E8M0": mx.uint8}
_ROWS_TOKENIZED = 2000

Headers = dict[str, tuple[mx.Dtype, list[int]]]


class Outline:
    """Reads `args.model`, a folder or a Hub repository, and fetches none of its weights."""

    def __init__(self, args: SimpleNamespace) -> None:
        self.folder: Path = utils._download(args.model, allow_patterns=_SMALL_FILES)
        self.headers = _local_headers(self.folder)
        if not self.headers and not Path(args.model).exists():
            self.headers = _hub_headers(args.model)
        if not self.headers:
            raise InputError(f"{args.model} lacks model*.safetensors files; download all of them")

    def build(self, args: SimpleNamespace) -> dict[str, Any]:
        """The keywords that `mlx_lm.lora` would give its trainer. Nothing is evaluated."""
        tensors = {name: mx.zeros(shape, dtype) for name, (dtype, shape) in self.headers.items()}
        load = rebound(
            utils.load_model,
            glob=SimpleNamespace(glob=lambda _: ["headers"]),
            mx=varied(mx, load=lambda _: tensors),
        )
        trust = {"trust_remote_code": True} if args.trust_remote_code else {}
        model, _ = load(self.folder, lazy=True, **trust)
        keywords: dict[str, Any] = {}
        quiet = ("print_lora_run_header", "print_trainable_parameters", "save_config")
        set_up = rebound(
            lora.train_model, train=keywords.update, **dict.fromkeys(quiet, lambda *_: None)
        )
        with tempfile.TemporaryDirectory() as scratch:
            set_up(varied(args, adapter_path=scratch, resume_adapter_file=None), model, [], [])
        return keywords

    def longest_row(self, args: SimpleNamespace) -> int | None:
        """The tokens in the longest training row, or None if no data is named."""
        if args.data == lora.CONFIG_DEFAULTS["data"] and not getattr(args, "hf_dataset", None):
            return None
        args = varied(args, train=True, test=False)
        tokenizer = utils.load_tokenizer(self.folder, {"trust_remote_code": args.trust_remote_code})
        rows = data.datasets(args, data.read(args), tokenizer)[0]
        by_characters = sorted(range(len(rows)), key=lambda index: -len(str(rows[index])))
        tokenized = CacheDataset(rows)
        return max(len(tokenized[index][0]) for index in by_characters[:_ROWS_TOKENIZED])


def _local_headers(folder: Path) -> Headers:
    """Empty unless every file is there, so that a download cut short is not taken for a model."""
    files, index = (
        sorted(folder.glob("model*.safetensors")),
        folder / "model.safetensors.index.json",
    )
    if index.exists() and not any(path.name == "model.safetensors" for path in files):
        named = json.loads(index.read_text()).get("weight_map", {}).values()
        if not all((folder / name).exists() for name in set(named)):
            return {}
    headers: Headers = {}
    for path in files:
        try:
            with open(path, "rb") as file:
                (size,) = struct.unpack("<Q", file.read(8))
                entries = json.loads(file.read(min(size, _LARGEST_HEADER)))
            entries.pop("__metadata__", None)
            headers |= {name: _entry(e["dtype"], e["shape"]) for name, e in entries.items()}
        except (struct.error, ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(
                f"{path}: cannot read its header ({error}); download it again"
            ) from None
    return headers


def _hub_headers(repository: str) -> Headers:
    from huggingface_hub import errors, get_safetensors_metadata

    try:
        files = get_safetensors_metadata(repository).files_metadata.values()
    except errors.NotASafetensorsRepoError:
        return {}
    return {name: _entry(t.dtype, t.shape) for file in files for name, t in file.tensors.items()}


def _entry(dtype: str, shape: list[int]) -> tuple[mx.Dtype, list[int]]:
    if dtype not in _DTYPES:
        raise InputError(f"MLX cannot load tensors of type {dtype}")
    return _DTYPES[dtype], shape
