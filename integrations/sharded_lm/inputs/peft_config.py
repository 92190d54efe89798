"""PEFT's `adapter_config.json`: the scale of each adapter, and the kinds that we cannot run."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sharded_lm.inputs.errors import InputError

MERGE_IN_PEFT = "merge it into its model with peft's merge_and_unload, and use that model"

# PEFT switches on each variant of LoRA with a key `use_x` or `x_config`, or with one of the others.
_VARIANT = re.compile(
    r"use_.*|.*_config|alora_invocation_tokens|layer_replication|lora_bias|trainable_token_indices"
)
_UNDERSTOOD = {"use_dora", "use_rslora", "eva_config", "megatron_config", "runtime_config"}
# The others, such as PiSSA, take the adapters' first values out of the base's weights.
_STARTS_THAT_LEAVE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class PeftConfig:
    alpha: float
    alpha_patterns: dict[re.Pattern[str], float]
    is_rank_stabilized: bool
    is_dora: bool

    def scale(self, names: list[str], rank: int) -> float:
        """That of the adapter whose target has one of `names`. The first pattern counts."""
        patterns = self.alpha_patterns.items()
        matches = (alpha for pattern, alpha in patterns if any(map(pattern.match, names)))
        return next(matches, self.alpha) / (math.sqrt(rank) if self.is_rank_stabilized else rank)


def read_config(file: Path, flag: str) -> PeftConfig:
    try:
        settings = json.loads(file.read_bytes())
        if not (unknown := _unknown_kind(settings)):
            patterns = (settings.get("alpha_pattern") or {}).items()
            return PeftConfig(
                float(settings["lora_alpha"]),
                {re.compile(rf"(.*\.)?({key})$"): float(alpha) for key, alpha in patterns},
                bool(settings.get("use_rslora")),
                bool(settings.get("use_dora")),
            )
    except (OSError, ValueError, KeyError, TypeError, AttributeError, re.error) as error:
        raise InputError(
            f"{flag}: {file} does not describe PEFT's adapters ({error!r}); use the one that peft "
            "wrote with the weights"
        ) from None
    raise InputError(
        f"{flag}: {file} sets {unknown} to {settings[unknown]!r}, and mlx-lm has only plain LoRA "
        f"and DoRA; {MERGE_IN_PEFT}"
    )


def _unknown_kind(settings: dict[str, Any]) -> str | None:
    """The key, if there is one, that makes the adapters compute something else."""
    if settings["peft_type"] != "LORA":
        return "peft_type"
    if settings.get("init_lora_weights", True) not in _STARTS_THAT_LEAVE_THE_BASE:
        return "init_lora_weights"
    variants = (key for key, value in settings.items() if value and _VARIANT.fullmatch(key))
    return next((key for key in variants if key not in _UNDERSTOOD), None)
