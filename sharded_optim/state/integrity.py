"""Long changes of state: they finish despite Ctrl-C, or are known to have been cut short."""

import contextlib
import enum
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any


class Harm(enum.Enum):
    """What is left in part if a change is cut short, worst first, and the way on."""

    VALUES = (
        "MLX has left the weights and the optimizer's state with no values. Build the model and "
        "the optimizer again, and load the last checkpoint."
    )
    SHARDS = (
        "the weights are neither whole nor sharded. Build the model and the optimizer again, and "
        "load the last checkpoint."
    )
    STATE = (
        "only a part of the weights and the optimizer's state has changed. Call load_checkpoint() "
        "with the last checkpoint, which is intact, or start again."
    )
    MODEL = (
        "the model holds only some of its weights. The training state is intact: call "
        "save_checkpoint(), build the model and the optimizer again, and load it."
    )
    GRADIENTS = (
        "only a part of the gradients is held. Call discard_gradients(), and take them again."
    )


# What each kind of call can live with.
FOR_UPDATE: frozenset[Harm] = frozenset()
FOR_WEIGHTS = frozenset({Harm.GRADIENTS})
FOR_SAVE = frozenset({Harm.GRADIENTS, Harm.MODEL})
FOR_LOAD = frozenset({Harm.GRADIENTS, Harm.STATE})


class Integrity:
    """The changes that have begun and not ended.

    One is noted before it begins, and struck off only once it has ended, so no handler has to run
    for it to be known. What replaces all that it touched, such as a load, mends it.
    """

    def __init__(self) -> None:
        self._unfinished: dict[Harm, str] = {}

    def note(self, what: str, harm: Harm) -> None:
        self._unfinished.setdefault(harm, what)

    def mend(self, harm: Harm) -> None:
        self._unfinished.pop(harm, None)

    @contextlib.contextmanager
    def changing(self, what: str, harm: Harm) -> Iterator[None]:
        harmed = harm in self._unfinished
        self.note(what, harm)
        yield
        if not harmed:
            self.mend(harm)

    def objection(self, call: str, bearable: frozenset[Harm]) -> RuntimeError | None:
        for harm in Harm:
            if harm in self._unfinished and harm not in bearable:
                what = self._unfinished[harm]
                return RuntimeError(f"{call} is refused: {what} was cut short, so {harm.value}")
        return None


class _Holder:
    """A handler that holds back the first Ctrl-C, and lets a second one through."""

    def __init__(self, usual: Callable[[int, FrameType | None], Any], what: str) -> None:
        self.usual, self._what = usual, what
        self.held = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.held:
            self.held = False
            self.usual(number, frame)
            return
        self.held = True
        if self.usual is signal.default_int_handler:
            text = f"\nsharded-optim: stopping after {self._what}. Ctrl-C again stops at once.\n"
            with contextlib.suppress(OSError):
                os.write(2, text.encode())  # `print` may be what the signal has interrupted.


@contextlib.contextmanager
def uninterrupted(what: str) -> Iterator[None]:
    """Ctrl-C takes effect at the end of the block."""
    usual = signal.getsignal(signal.SIGINT)
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or not callable(usual) or isinstance(usual, _Holder):
        yield
        return
    holder = _Holder(usual, what)
    try:
        signal.signal(signal.SIGINT, holder)
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if holder.held:
            usual(signal.SIGINT, None)
