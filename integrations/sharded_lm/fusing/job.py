"""What one `sharded_lm.fuse` is to do, and the model that it reads."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mlx.nn import Module
from mlx_lm import utils

from sharded_lm.inputs.errors import InputError
from sharded_lm.inputs.weights import load_adapters


@dataclass(frozen=True)
class Job:
    """The command's flags."""

    model: str
    adapter_path: str
    save_path: str
    format: str
    overwrite: bool
    dequantize: bool
    export_gguf: bool
    gguf_path: str
    upload_repo: str | None
    trust_remote_code: bool

    @property
    def hub_name(self) -> str | None:
        return None if os.path.exists(self.model) else self.model

    @cached_property
    def base(self) -> Path:
        """The model's folder. One from the Hub is there once `tokenizer` has been read."""
        return Path(utils.hf_repo_to_path(self.model) if self.hub_name else self.model)

    @cached_property
    def folder(self) -> Path:
        return Path(self.save_path).resolve()

    @property
    def in_place(self) -> bool:
        return self.folder.exists() and self.folder.samefile(self.base)

    @cached_property
    def gguf_file(self) -> Path:
        path = Path(self.save_path, f"{self.gguf_path.removesuffix('.gguf')}.gguf")
        return path.parent.resolve() / path.name

    def tokenizer(self) -> Any:
        """Fetches the whole model if need be, and shows that it loads."""
        try:
            return utils.load(self.model, lazy=True, trust_remote_code=self.trust_remote_code)[1]
        except Exception as error:  # A damaged config or tokenizer can raise any kind.
            raise InputError(f"cannot load the model {self.model}: {error}") from error

    def load_base(self) -> tuple[Module, dict[str, Any]]:
        """A lazy model of the caller's own, so that what is read from it stays in no other."""
        return utils.load_model(self.base, lazy=True, trust_remote_code=self.trust_remote_code)

    def load_tuned(self) -> tuple[Module, dict[str, Any]]:
        model, config = self.load_base()
        load_adapters(model, self.adapter_path)
        return model, config
