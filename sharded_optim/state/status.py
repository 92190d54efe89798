"""What the updates have found. A compiled step cannot raise, so it records faults here."""

import enum
from typing import Any

import mlx.core as mx

from ..distributed.transport import Transport
from ..errors import warn
from .integrity import Integrity

MAX_SKIPS_IN_A_ROW = 20
_FIRST_SCALE = 2.0**10
_LARGEST_SCALE = 2.0**24
_UPDATES_PER_DOUBLING = 1000


class Fault(enum.IntEnum):
    NONE = 0
    TREATMENT = 1
    NOT_AVERAGED = 2
    BYPASS = 3
    ASSIGNMENT = 4


_MESSAGES = {
    Fault.TREATMENT: (
        "The gradients given to the optimizer are not one factor per parameter times the sum of "
        "all backward passes since the last update. At stages 2 and 3 the trainer may sum them, "
        "average them over ranks, then scale or clip them by norm. After a backward pass that "
        "you throw away, call optimizer.discard_gradients(). To weight micro-batches or ranks, "
        "weight the loss. Do anything else, such as clipping by value or masking rows, in your "
        "optimizer's `apply_single`, which sees true tensors (docs/recipes.md), or use stage=1."
    ),
    Fault.NOT_AVERAGED: (
        "The gradients were averaged over the ranks, but differ between them now. Pass them all "
        "through average_gradients at every update, after anything that differs by rank."
    ),
    Fault.BYPASS: (
        "The loss uses placeholders or takes a gradient inside itself, which sharded weights do "
        "not support. Read weights as attributes (layer.weight) or by calling model.parameters() "
        "in the loss, or use stage=1."
    ),
    Fault.ASSIGNMENT: (
        "The model's forward pass changes the value of a sharded weight, and the change would be "
        "lost. Use stage=1, or stage=2 if that weight is frozen."
    ),
}


class Status:
    """Counters and verdicts, held as arrays in `state` so that a compiled step can change them.

    A step may `flag` a fault. No update is then applied until `check`, in Python, has raised it.
    """

    def __init__(self, scales_loss: bool, transport: Transport) -> None:
        self.integrity = Integrity()
        self._transport = transport
        self.state: dict[str, Any] = {
            "grad_norm": mx.array(0.0),
            "good_in_a_row": mx.array(0),
            "skipped": mx.array(0),
            "skipped_in_a_row": mx.array(0),
            "fault": mx.array(0),
            # A number that depends on this rank's own gradients, and whether all ranks' were equal.
            "fingerprint": mx.array(0.0),
            "identical": mx.array(False),
            # The share of this rank's micro-batches that count in the next update.
            "counted": mx.array(1.0),
        }
        # How many skipped updates the user has been told of.
        self.reported = 0
        # Whether to say so, once, if all ranks compute the same gradients.
        self.warns_of_identical = True
        # What this rank knows of the cause of a fault, beyond its kind.
        self.details: dict[Fault, str] = {}
        self.scale_loss(scales_loss)

    def scale_loss(self, scales_loss: bool) -> None:
        self.scales_loss = scales_loss
        self.state["loss_scale"] = mx.array(_FIRST_SCALE if scales_loss else 1.0)

    @property
    def scale(self) -> mx.array:
        scale: mx.array = self.state["loss_scale"]
        return scale

    def flag(self, fault: Fault, found: mx.array) -> None:
        """Stop all updates until `check` has raised."""
        code = mx.where(found, int(fault), int(Fault.NONE))
        self.state["fault"] = mx.maximum(self.state["fault"], code)

    def record(self, norm: mx.array, counts: mx.array) -> mx.array:
        """Note an update with this gradient norm, and say whether it is to be applied."""
        state = self.state
        sound = mx.equal(state["fault"], int(Fault.NONE))
        finite = mx.isfinite(norm)
        skipped = sound & ~finite
        state["grad_norm"] = norm
        state["skipped"] = state["skipped"] + skipped
        state["skipped_in_a_row"] = mx.where(skipped, state["skipped_in_a_row"] + 1, 0)
        if self.scales_loss:
            good = mx.where(skipped, 0, state["good_in_a_row"] + 1)
            change = mx.where(skipped, 0.5, mx.where(good == _UPDATES_PER_DOUBLING, 2.0, 1.0))
            state["loss_scale"] = mx.minimum(self.scale * change, _LARGEST_SCALE)
            state["good_in_a_row"] = good % _UPDATES_PER_DOUBLING
        return sound & finite & counts

    def check(self, seen: dict[str, Any] | None = None) -> None:
        """Report skips and raise faults, from the present state or from one `seen` earlier."""
        seen = seen or self.state
        if fault := seen["fault"].item():
            self.state["fault"] = mx.array(0)
            raise self.error(Fault(fault))
        self._transport.check_values(lambda: self._report_identical(seen))
        self._transport.check_values(lambda: self._report_skips(seen))

    def error(self, fault: Fault) -> RuntimeError:
        detail = self.details.get(fault, "")
        return RuntimeError(f"{detail}{_MESSAGES[fault]} The update was not applied.")

    def _report_identical(self, seen: dict[str, Any]) -> None:
        if self.warns_of_identical and seen["identical"].item():
            self.warns_of_identical = False
            warn(
                "All ranks computed identical gradients, so they seem to train on the same rows, "
                "and the extra machines add memory but no speed. Give each rank its own rows."
            )

    def _report_skips(self, seen: dict[str, Any]) -> None:
        skipped = seen["skipped"].item()
        if skipped <= self.reported:
            return
        self.reported = skipped
        causes = "Look for a batch with no target tokens, a learning rate too high, or overflow."
        run = seen["skipped_in_a_row"].item()
        if run >= MAX_SKIPS_IN_A_ROW:
            raise RuntimeError(
                f"The gradients were not finite in {run} updates in a row, so training stops. "
                f"The weights are as the last good update left them. {causes}"
            )
        warn(
            f"All ranks skipped an update whose gradients were not finite ({skipped} so far). "
            + causes
        )
