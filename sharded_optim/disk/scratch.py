"""A run's own folder in `offload_dir`. It goes at exit or, after a kill, at the next start."""

import contextlib
import fcntl
import itertools
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

from ..errors import RankWarning, warn
from ..plan.memory import size_text
from .system import allow_open_files, exclude_from_backups

_PREFIX = "sharded-optim-scratch-"
# Without a lock, no other run can tell that this one is alive. So none looks for this name.
_UNLOCKED_PREFIX = "sharded-optim-unlocked-"


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Raises `BlockingIOError` if it is taken. The system drops a lock when its process dies."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


class Scratch:
    """A folder that exists, locked, until `remove` or until this object is collected.

    A failure to use it does not raise at once. It is kept as `fault`, for the next meeting.
    """

    def __init__(self, parent: str | os.PathLike[str] | None, rank: int) -> None:
        self._parent = Path(parent or tempfile.gettempdir()).expanduser().absolute()
        self._rank = rank
        self._numbers = itertools.count()
        # The first failure to read or write here. What was stored is incomplete from then on.
        self.fault: OSError | None = None
        allow_open_files()
        held = contextlib.ExitStack()
        self.remove = weakref.finalize(self, held.close)
        with self.guarded():
            # Not its parents: a disk that is not mounted must not be stood in for by a folder.
            self._parent.mkdir(exist_ok=True)
            for other in self._parent.glob(f"{_PREFIX}*"):
                with contextlib.suppress(OSError), locked(other):
                    shutil.rmtree(other, ignore_errors=True)
            # It gets the name that other runs look for only once it is locked.
            new = Path(tempfile.mkdtemp(prefix=".", dir=self._parent))
            try:
                held.enter_context(locked(new))
                prefix = _PREFIX
            except OSError:  # Some network shares cannot.
                prefix = _UNLOCKED_PREFIX
                warn(
                    f"{self._parent} has no locks, so if this run is killed, no later one will "
                    f"remove its scratch files. Delete {prefix}* there once no run is using it.",
                    RankWarning,
                )
            self.path = new.rename(self._parent / f"{prefix}{new.name[1:]}")
            held.callback(shutil.rmtree, self.path, ignore_errors=True)
            exclude_from_backups(self.path)
        if self.fault:
            raise self.fault

    def new_file(self, suffix: str) -> Path:
        return self.path / f"{next(self._numbers)}{suffix}"

    def free(self) -> int:
        return shutil.disk_usage(self.path).free

    def require(self, nbytes: int) -> None:
        if nbytes > (free := self.free()):
            raise OSError(
                f"Rank {self._rank} needs {size_text(nbytes)} in {self._parent} for offloading, "
                f"and {size_text(free)} is free. Free some space, or choose another offload_dir."
            )

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Note a failure and go on, so that this rank stays in step until the ranks next meet."""
        try:
            yield
        except (OSError, RuntimeError, ValueError) as error:
            cause = getattr(error, "strerror", None) or str(error).rstrip(".")
            self.fault = self.fault or OSError(
                f"Rank {self._rank} cannot use {self._parent} for offloading: {cause}. Free some "
                "space there, or choose an offload_dir that it can write to. Any checkpoint that "
                "was saved is whole, and can be resumed."
            )
