"""Catching a trainer that would save placeholders as weights, by the names that its code uses."""

import dis
import itertools
from types import CodeType

from sharded_optim.integration import warn

_OUR_SAVES = {"save_trainable_weights", "save_checkpoint", "gathered", "unshard"}
_FILE_SAVES = {"save_safetensors", "savez", "savez_compressed", "save_gguf"}
HOW_TO_SAVE = (
    "Call optimizer.save_trainable_weights(path) on every rank, or save inside "
    "`with optimizer.gathered():`, or use stage=1."
)


def judge_unknown(name: str, code: CodeType) -> None:
    names = set(code.co_names)
    if names & _OUR_SAVES:
        return
    saves = bool(names & _FILE_SAVES) and "tree_flatten" in names
    if (saves or "adapter_file" in names) and asks_when_to_save(code):
        raise RuntimeError(
            f"{name} saves the model in a way that sharded-optim cannot serve, so its files "
            f"would hold no weights. {HOW_TO_SAVE}"
        )
    if "save_weights" in names or (saves and names & {"parameters", "trainable_parameters"}):
        warn(
            f"{name} seems to save the model's parameters, which are placeholders and not weights "
            f"while it is sharded. {HOW_TO_SAVE}"
        )


def asks_when_to_save(code: CodeType) -> bool:
    """Whether it computes `... % steps_per_save`, and does not just pass that number on."""
    pairs = itertools.pairwise(dis.get_instructions(code))
    return any(a.argval == "steps_per_save" and b.argrepr == "%" for a, b in pairs)
