"""What a run adds to the optimizer's checkpoints, so that it can be resumed exactly."""

from typing import Any

from mlx.nn import Module

from sharded_lm.compat.adapters import adapters_of
from sharded_lm.training import display
from sharded_lm.training.folder import saved_checkpoints
from sharded_lm.training.output import Output
from sharded_lm.training.position import Position
from sharded_optim import CheckpointError
from sharded_optim.integration import Handle


class Checkpointer:
    """Saves the run's position and settings with each checkpoint, and restores them.

    It starts with no checkpoint. `restore` and each `save` move it on to a later iteration.
    """

    def __init__(
        self, handle: Handle, model: Module, output: Output, position: Position, start: str | None
    ) -> None:
        """`start` is the hash of the starting weights, if they are DPO's reference."""
        self._start = start
        self._handle = handle
        self._output = output
        self._position = position
        # As the user set them for this run, before a checkpoint could overwrite them.
        self._rates = handle.fixed_rates()
        self._scales = _adapter_scales(model)
        # The iteration of the newest checkpoint, or 0.
        self._newest = 0

    def save(self) -> None:
        """All ranks: write a checkpoint of the last update, unless there is one."""
        iteration = self._position.iteration
        if self._output.keep and iteration > self._newest:
            settings: dict[str, Any] = {
                "learning_rates": self._rates,
                "adapter_scales": self._scales,
            }
            settings |= {"dpo_start_sha256": self._start} if self._start else {}
            extra = {"sharded_lm": self._position.export() | settings}
            self._output.save_checkpoint(iteration, extra)
            self._newest = iteration

    def restore(self, extra: Any) -> None:
        """`extra` is what `save` stored in the checkpoint that was just loaded."""
        if not isinstance(extra, dict) or "sharded_lm" not in extra:
            raise CheckpointError(
                f"The newest checkpoint in {self._output.checkpoints} was not written by "
                "sharded_lm and has no place in the data. Use optimizer.load_checkpoint, without "
                "resume."
            )
        saved = extra["sharded_lm"]
        self._check_scales(saved)
        self._check_reference(saved.get("dpo_start_sha256"))
        if self._handle.cluster.size > 1 and self._handle.has_statistics():
            display.say("note", "every rank now has rank 0's BatchNorm statistics")
        self._position.restore(saved)
        self._newest = self._position.iteration
        # A rate that the user has changed since then wins over the one in the checkpoint.
        for leaf, then, now in zip(self._handle.optimizers, saved["learning_rates"], self._rates):
            if now is not None and now != then:
                leaf.learning_rate = now
                display.say("note", f"the learning rate is now {now:g}")

    def what_is_safe(self) -> str:
        iteration = self._newest
        # Rank 0 may have finished a checkpoint of which the others never heard.
        if self._handle.cluster.rank == 0 and (found := saved_checkpoints(self._output.folder)):
            iteration = int(found[-1].name)
        if iteration:
            return f"Iteration {iteration} is safe in {self._output.checkpoints}."
        return "There is no checkpoint, so training will start from the beginning."

    def _check_reference(self, then: str | None) -> None:
        if then == self._start:
            return
        folder = self._output.folder
        if then and self._start:
            raise CheckpointError(
                f"The DPO run in {folder} started from other weights, which are its reference. "
                "Give the model and resume_adapter_file that it had, or start a new run."
            )
        raise CheckpointError(
            f"The run in {folder} has the objective {'dpo' if then else 'sft'}, so it cannot go on "
            "with another. Choose a new adapter_path, and set resume_adapter_file to "
            f"{self._output.weights} to start from its result."
        )

    def _check_scales(self, saved: dict[str, Any]) -> None:
        configured = self._output.configured_scale()
        if "adapter_scales" in saved:
            scales = saved["adapter_scales"]
        elif configured and self._scales:
            # An older checkpoint has no scales, but the config beside it has one.
            scales = [configured]
        else:
            return
        if scales not in (None, self._scales):
            raise CheckpointError(
                f"The checkpoints in {self._output.checkpoints} were trained with the adapter "
                f"scale {scales}, and this run has {self._scales}. Set it as it was, or start a "
                "new run."
            )


def _adapter_scales(model: Module) -> list[float]:
    scales = (getattr(adapter, "scale", None) for adapter in adapters_of(model).values())
    return sorted({float(scale) for scale in scales if isinstance(scale, int | float)})
