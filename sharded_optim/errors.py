"""What the package raises, and how it warns."""

import warnings


class DoesNotFit(ValueError):
    """No set-up that was allowed is within the budget."""


class ClusterError(RuntimeError):
    """The ranks disagree, or one of them failed."""


class RankWarning(RuntimeWarning):
    """Concerns this rank alone, so it is shown even where only rank 0 prints."""


class CheckpointError(ValueError):
    """A checkpoint is damaged, or is not for this model and optimizer. Nothing was changed."""


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    warnings.warn(message, category, stacklevel=3)
