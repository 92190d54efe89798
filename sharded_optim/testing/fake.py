"""Ranks as threads that take turns, with real arithmetic."""

import contextlib
import functools
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import mlx.core as mx
import numpy as np

from ..compat.arrays import random_words, raw_bytes, set_random_key
from ..compat.transforms import compile_is_on
from ..distributed.backends import BACKENDS, Backend, Group
from ..errors import ClusterError
from ..layout.pieces import Tensor
from . import threads
from .double import Double, answering, check_ranks

T = TypeVar("T")

_REDUCTIONS = {"all_max": mx.maximum, "all_min": mx.minimum}
_NOT_IN_NCCL = (mx.bool_, mx.int16, mx.uint16, mx.complex64)


class _Message(NamedTuple):
    """An array's bytes, which unlike the array may pass between threads."""

    tensor: Tensor  # It has the name of the operation.
    raw: np.ndarray


class _Abandoned(BaseException):
    """Unwinds a rank after another has failed."""


class _Turns:
    """One rank runs at a time, so a wait that can never end is seen at once."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.running = 0
        self.failure: BaseException | None = None
        # By a collective's number, what each rank has brought to it.
        self.rounds: dict[int, dict[int, _Message]] = defaultdict(dict)
        # By sender and receiver.
        self.mail: dict[tuple[int, int], deque[_Message]] = defaultdict(deque)
        self._waits: dict[int, tuple[str, Callable[[], bool]]] = {
            rank: ("its start", lambda: True) for rank in range(size)
        }
        self._wake = [threading.Semaphore(0) for _ in range(size)]
        # Each rank has its own copy of what is global, as a process would.
        self._globals = [(np.random.get_state(), mx.default_device())] * size

    def wait(self, rank: int, what: str, ready: Callable[[], bool]) -> None:
        if not ready():
            self._waits[rank] = what, ready
            self._globals[rank] = np.random.get_state(), mx.default_device()
            self.pass_on()
            self.take(rank)
            if not ready():
                raise _Abandoned

    def take(self, rank: int) -> None:
        self._wake[rank].acquire()
        generator, device = self._globals[rank]
        np.random.set_state(generator)
        mx.set_default_device(device)

    def pass_on(self) -> None:
        ready = [rank for rank, (_, test) in sorted(self._waits.items()) if test()]
        if self._waits and not ready:
            stuck = "; ".join(
                f"rank {r} waits for {w}" for r, (w, _) in sorted(self._waits.items())
            )
            self.fail(ClusterError(f"The ranks would hang: {stuck}; any others have returned."))
        if self._waits:
            self.running = (ready or list(self._waits))[0]
            del self._waits[self.running]
            self._wake[self.running].release()

    def fail(self, error: BaseException) -> None:
        self.failure = self.failure or error


def _pack(name: str, x: mx.array) -> _Message:
    return _Message(Tensor(name, tuple(x.shape), x.dtype), raw_bytes(x).copy())


def _unpack(message: _Message) -> mx.array:
    tensor, raw = message
    flat = mx.array(raw).view(tensor.dtype) if raw.size else mx.zeros(0, tensor.dtype)
    return flat.reshape(tensor.shape)


class _FakeGroup(Double):
    """One rank's end. It counts its collectives, and each waits for the others' of that number."""

    def __init__(self, rank: int, turns: _Turns, backend: Backend) -> None:
        super().__init__(rank, turns.size, backend)
        self._turns = turns
        self._round = 0

    def collective(self, name: str, x: mx.array) -> mx.array:
        self._support(name, x.dtype, name != "sum_scatter" or self.backend.sum_scatter)
        turns, rank, size = self._turns, self.rank(), self.size()
        posted = turns.rounds[self._round]
        mine = _pack(name, x)
        posted[rank] = mine
        turns.wait(rank, f"{name} of {mine.tensor}", lambda: len(posted) == size)
        turns.rounds.pop(self._round, None)
        self._round += 1
        calls = [f"{posted[r].tensor.name} of {posted[r].tensor}" for r in range(size)]
        for other, call in enumerate(calls):
            if call != calls[0]:
                raise ClusterError(
                    f"The ranks disagree on a collective: {calls[0]} on rank 0, {call} on rank "
                    f"{other}."
                )
        parts = [_unpack(posted[r]) for r in range(size)]
        if name == "all_gather":
            return mx.concatenate(parts) if x.ndim else mx.stack(parts)
        total = functools.reduce(_REDUCTIONS.get(name, mx.add), parts)
        mx.eval(total)  # How it was summed is no part of the caller's graph.
        return mx.contiguous(mx.split(total, size)[rank]) if name == "sum_scatter" else total

    def send(self, x: mx.array, dst: int) -> mx.array:
        self._support_peer("send", x.dtype, dst)
        self._turns.mail[self.rank(), dst].append(_pack("send", x))
        return x

    def recv(self, shape: tuple[int, ...], dtype: mx.Dtype, src: int) -> mx.array:
        self._support_peer("recv", dtype, src)
        box = self._turns.mail[src, self.rank()]
        self._turns.wait(self.rank(), f"a message from rank {src}", lambda: bool(box))
        message = box.popleft()
        wanted = Tensor("recv", shape, dtype)
        if str(message.tensor) != str(wanted):
            raise ClusterError(
                f"Rank {src} sent {message.tensor}; rank {self.rank()} expects {wanted}."
            )
        return _unpack(message)

    def _support_peer(self, name: str, dtype: mx.Dtype, peer: int) -> None:
        neighbour = (peer - self.rank()) % self.size() in (1, self.size() - 1)
        reachable = neighbour or self.backend.name == "mpi"
        self._support(f"{name} with rank {peer}", dtype, self.backend.send and reachable)

    def _support(self, name: str, dtype: mx.Dtype, supported: bool) -> None:
        if not supported or (self.backend.name == "nccl" and dtype in _NOT_IN_NCCL):
            raise RuntimeError(f"The {self.backend.name} backend has no {name} for {dtype}.")


@contextlib.contextmanager
def _uncompiled() -> Iterator[None]:
    """A fake collective needs its input's value, which a compiled function does not have."""
    was_on = compile_is_on()
    mx.disable_compile()
    try:
        yield
    finally:
        if was_on:
            mx.enable_compile()


def run_ranks(
    n: int, fn: Callable[[Group], T], *, backend: str = "ring", timeout: float = 600
) -> list[T]:
    """Call `fn(group)` once per rank in this process, and return the results by rank.

    Inside `fn`, `mx.distributed` answers for the group, with only the operations and dtypes of
    `backend`, and `mx.compile` does nothing. Build arrays inside `fn`, or evaluate them first:
    MLX ties an unevaluated array to its thread. The first exception of any rank is raised here.
    """
    check_ranks(n)
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}.")
    turns = _Turns(n)
    key = random_words()
    numpy_state = np.random.get_state()
    groups = [_FakeGroup(rank, turns, BACKENDS[backend]) for rank in range(n)]
    results: list[Any] = [None] * n

    def play(rank: int) -> None:
        turns.take(rank)
        try:
            set_random_key(key)
            results[rank] = fn(groups[rank])
            mx.eval(results[rank])
        except _Abandoned:
            pass
        except BaseException as error:
            error.add_note(f"Raised on rank {rank} of {n}.")
            turns.fail(error)
        finally:
            turns.pass_on()

    with _uncompiled(), answering(lambda: groups[turns.running]):
        finished = [threads.start(functools.partial(play, rank)) for rank in range(n)]
        turns.pass_on()
        deadline = time.monotonic() + timeout
        for event in finished:
            if not event.wait(max(0, deadline - time.monotonic())):
                raise TimeoutError(f"Rank {turns.running} is still running after {timeout:g} s.")
    np.random.set_state(numpy_state)
    if turns.failure:
        raise turns.failure
    return results
