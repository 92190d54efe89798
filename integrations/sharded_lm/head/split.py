"""A model's call, split into its backbone's output and a head that may be taken in chunks."""

from collections.abc import Callable

import mlx.core as mx
from mlx.nn import Module

from sharded_lm.head.proof import why_inseparable
from sharded_lm.head.true_call import true_logits
from sharded_lm.head.twin import Head, backbone_of
from sharded_lm.head.verdicts import HeadCode, tell, verdict
from sharded_optim.integration import why_not_side_by_side

# Enough for the fused attention that a GPU would use. They are never computed.
_TRIAL_TOKENS = 12


class Splitter:
    """Unless it is `possible`, call the model in the usual way. The user has been told why."""

    def __init__(self, model: Module) -> None:
        self._model = model
        self._parts: tuple[Module, HeadCode] | None = None
        backbone = backbone_of(model)
        if backbone is None:
            tell(model, "its blocks are not in a module of their own")
            return
        code = HeadCode(model, backbone)
        if unknown := code.surroundings.unknown:
            tell(model, f"its head reads `{unknown}`, which may change or hold weights unseen")
            return
        self._parts = backbone, code

    @property
    def possible(self) -> bool:
        return self._parts is not None

    def watch(self) -> Callable[[], bool]:
        """Gives whether the head's code and settings are sure to be as they are now."""
        assert self._parts is not None
        _, code = self._parts
        settings = code.settings()
        return lambda: code.surroundings.unchanged() and code.settings() == settings

    def __call__(self, inputs: mx.array) -> Head | mx.array:
        """Inside `as_call_of`: the head or, if that fails its proof, all the logits.

        Every call takes the same way, whatever is known already. Ranks trace at different times,
        and must gather the same units.
        """
        assert self._parts is not None
        model, (backbone, code) = self._model, self._parts
        head = Head(model, backbone, inputs)
        if head.obstacle:
            tell(model, head.obstacle)
            return head.logits
        if reason := verdict(model, head, code, why_inseparable):
            tell(model, reason)
            logits: mx.array = true_logits(head, head.hidden, inputs)
            return logits
        return head


def why_not_together(model: Module) -> str:
    """Empty if several micro-batches can go through the model's units and its head together."""
    split, heads = Splitter(model), list[Head | mx.array]()
    needs_logits = "its head cannot be taken in chunks"
    if not split.possible:
        return needs_logits
    tokens = mx.zeros((1, _TRIAL_TOKENS), mx.int32)
    model.train()
    if why := why_not_side_by_side(model, lambda: heads.append(split(tokens))):
        return why
    return "" if isinstance(heads[0], Head) else needs_logits
