"""The model as training would set it up, with no values, from its config and any headers."""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import huggingface_hub as hub
import mlx.core as mx
from mlx_lm import utils

from sharded_lm.compat.dry_run import set_up_on_paper, tensors_from_config
from sharded_lm.compat.hub import NetworkError, folder_of
from sharded_lm.inputs.errors import InputError
from sharded_lm.inputs.trainable import unfreeze

_DTYPES = {"BOOL": mx.bool_, "BF16": mx.bfloat16, "F16": mx.float16, "F32": mx.float32}
_DTYPES |= {f"I{bits}": getattr(mx, f"int{bits}") for bits in (8, 16, 32, 64)}
_DTYPES |= {f"U{bits}": getattr(mx, f"uint{bits}") for bits in (8, 16, 32, 64)}
_DTYPES |= {"F8_E4M3": mx.uint8, "F8_E8M0": mx.uint8}
_MOST_TOKENS = 2**17


class Outline:
    """A model's config and the names, shapes and types of its tensors, which never change.

    `args.model` is a folder or a Hub repository. None of its weights is fetched.
    """

    def __init__(self, args: SimpleNamespace) -> None:
        try:
            self.folder = folder_of(args.model)
        except (NetworkError, hub.errors.LocalEntryNotFoundError) as error:
            cause = " ".join(str(error.__cause__ or error).split())
            raise InputError(
                f"--model: cannot fetch {args.model} from the Hub ({cause}); check its name and "
                "the network, or name the model's folder"
            ) from None
        try:
            files = [
                hub.parse_local_safetensors_file_metadata(path) for path in _files(self.folder)
            ]
            if not files and not Path(args.model).exists():
                files = list(hub.get_safetensors_metadata(args.model).files_metadata.values())
        except (hub.errors.NotASafetensorsRepoError, hub.errors.OfflineModeIsEnabled, NetworkError):
            files = []
        except (hub.errors.SafetensorsParsingError, AttributeError, TypeError) as error:
            raise InputError(
                f"{args.model}: cannot read its header ({error}); download it again"
            ) from None
        self.headers = {name: info for file in files for name, info in file.tensors.items()}
        self.config = utils.load_config(self.folder)
        if unknown := {info.dtype for info in self.headers.values()} - _DTYPES.keys():
            raise InputError(f"MLX cannot load tensors of type {min(unknown)}")

    def tensors(self) -> dict[str, mx.array]:
        """Those in the model's files, or else those that its config implies."""
        listed = {name: mx.zeros(t.shape, _DTYPES[t.dtype]) for name, t in self.headers.items()}
        return listed or tensors_from_config(self.folder)

    def most_tokens(self) -> int:
        inner = self.config.get("text_config") or self.config
        return int(inner.get("max_position_embeddings") or _MOST_TOKENS)

    def build(self, args: SimpleNamespace) -> dict[str, Any]:
        """The keywords that `mlx_lm.lora` would give its trainer. Nothing is evaluated."""
        keywords = set_up_on_paper(self.folder, self.tensors(), args)
        unfreeze(keywords["model"], args.trainable)
        return keywords


def _files(folder: Path) -> list[Path]:
    """Empty unless every file is there, so that a download cut short is not taken for a model."""
    index = folder / "model.safetensors.index.json"
    if index.exists() and not (folder / "model.safetensors").exists():
        named = json.loads(index.read_text()).get("weight_map", {}).values()
        if not all((folder / name).exists() for name in set(named)):
            return []
    return sorted(folder.glob("model*.safetensors"))
