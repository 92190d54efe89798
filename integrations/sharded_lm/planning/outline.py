"""The model as training would set it up, with no values, from its config and any headers."""

import contextlib
import heapq
import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import huggingface_hub as hub
import mlx.core as mx
from mlx_lm import lora, utils

from sharded_lm.compat.dry_run import set_up_on_paper, tensors_from_config
from sharded_lm.compat.hub import NetworkError, folder_of
from sharded_lm.compat.reuse import varied
from sharded_lm.inputs import data
from sharded_lm.inputs.errors import InputError
from sharded_lm.inputs.trainable import unfreeze
from sharded_lm.planning.micro_batches import padded
from sharded_lm.rows.sequence import Row
from sharded_lm.rows.split import Split, load_splits

_DTYPES = {"BOOL": mx.bool_, "BF16": mx.bfloat16, "F16": mx.float16, "F32": mx.float32}
_DTYPES |= {f"I{bits}": getattr(mx, f"int{bits}") for bits in (8, 16, 32, 64)}
_DTYPES |= {f"U{bits}": getattr(mx, f"uint{bits}") for bits in (8, 16, 32, 64)}
_DTYPES |= {"F8_E4M3": mx.uint8, "F8_E8M0": mx.uint8}
_ROWS_TOKENIZED, _ROWS_SAMPLED = 2000, 500
_MOST_TOKENS = 2**17


@dataclass(frozen=True)
class Rows:
    """The data's lengths in tokens, and its numbers of rows. With no data there is no `longest`."""

    longest: int | None = None
    sample: Sequence[int] = ()
    training: int = 0
    validation: int = 0
    # The mean number in a row. A template that rewrites earlier turns makes several of a chat.
    sequences: float = 1.0

    def usual(self, limit: int) -> int | None:
        """The mean length of a padded row."""
        lengths = [padded(length, limit) for length in self.sample]
        return round(statistics.mean(lengths)) if lengths else None

    def share_within(self, tokens: int) -> float | None:
        if not (self.longest and self.sample):
            return None
        if tokens >= self.longest:
            return 1.0
        return sum(length <= tokens for length in self.sample) / (len(self.sample) + 1)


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

    def measure_rows(self, args: SimpleNamespace) -> Rows:
        if args.data == lora.CONFIG_DEFAULTS["data"] and not getattr(args, "hf_dataset", None):
            return Rows()
        args = varied(args, train=True, test=False)
        trust = {"trust_remote_code": args.trust_remote_code}
        tokenizer = utils.load_tokenizer(self.folder, trust, self.config.get("eos_token_id"))
        training, validation, _ = load_splits(args, data.read(args), tokenizer, None)
        longest = max((row.length for row in _read(training, _longest_rows(training))), default=1)
        rows = _read(training, range(0, len(training), max(1, len(training) // _ROWS_SAMPLED)))
        sample = [row.length for row in rows]
        sequences = statistics.mean([max(1, len(row.sequences)) for row in rows] or [1])
        return Rows(longest, sample, len(training), len(validation), sequences)


def _longest_rows(split: Split) -> list[int]:
    """The longest in tokens is taken to be among the longest in characters."""
    rows = split.dataset
    return heapq.nlargest(_ROWS_TOKENIZED, range(len(rows)), lambda index: len(str(rows[index])))


def _read(split: Split, indices: Iterable[int]) -> list[Row]:
    rows = []
    for index in indices:
        with contextlib.suppress(InputError):  # The run itself reports a broken row.
            rows.append(split[index])
    return rows


def _files(folder: Path) -> list[Path]:
    """Empty unless every file is there, so that a download cut short is not taken for a model."""
    index = folder / "model.safetensors.index.json"
    if index.exists() and not (folder / "model.safetensors").exists():
        named = json.loads(index.read_text()).get("weight_map", {}).values()
        if not all((folder / name).exists() for name in set(named)):
            return []
    return sorted(folder.glob("model*.safetensors"))
