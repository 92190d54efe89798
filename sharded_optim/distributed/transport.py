"""What moves arrays between the ranks. The collectives are written against `Transport` alone."""

import abc
import os
from collections.abc import Callable

import mlx.core as mx

from ..compat.graph import can_read_graphs
from ..compat.history import is_summed
from ..errors import ClusterError
from .backends import Backend, Group, backend_of, join_world, launched_ranks


class Transport(abc.ABC):
    """Has a group's `rank` and `size`, and is accepted wherever a group is."""

    # Whether a wait for another rank can last for ever, and so needs the watchdog.
    can_hang = True

    def __init__(self, rank: int, size: int, backend: Backend) -> None:
        self._rank, self._size, self.backend = rank, size, backend

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    @property
    def stream(self) -> mx.Stream:
        return mx.default_stream(mx.Device(mx.cpu))

    @abc.abstractmethod
    def collective(self, name: str, x: mx.array) -> mx.array:
        """`mx.distributed`'s operation of that name, such as "all_gather"."""

    @abc.abstractmethod
    def send(self, x: mx.array, dst: int) -> mx.array: ...

    @abc.abstractmethod
    def recv(self, shape: tuple[int, ...], dtype: mx.Dtype, src: int) -> mx.array: ...

    def has_summed(self, array: mx.array) -> bool:
        """Whether `array` is known to be an average over the ranks."""
        return is_summed(array)

    def shows_sums(self) -> bool:
        """Whether an `all_sum` can be found in a graph, so that the host can wait for it."""
        return can_read_graphs()

    def check_values(self, check: Callable[[], None]) -> None:
        """Run a check whose verdict rests on the values that other ranks sent."""
        check()

    def before_save(self) -> None:  # noqa: B027
        """Called before values that other ranks sent are written to a file."""


class MlxTransport(Transport):
    """The only caller of `mx.distributed`'s operations."""

    def __init__(self, group: Group) -> None:
        super().__init__(group.rank(), group.size(), backend_of(group))
        self._group = group
        if self.backend.on_gpu and os.environ.get("MLX_USE_CUDA_GRAPHS") != "0":
            raise ClusterError(
                "Inside a CUDA graph, mx.depends does not keep NCCL's collectives in order. Set "
                "MLX_USE_CUDA_GRAPHS=0 on every rank, or use the ring backend."
            )

    @property
    def stream(self) -> mx.Stream:
        return mx.default_stream(mx.Device(mx.gpu if self.backend.on_gpu else mx.cpu))

    def collective(self, name: str, x: mx.array) -> mx.array:
        result: mx.array = getattr(mx.distributed, name)(x, group=self._group, stream=self.stream)
        return result

    def shows_sums(self) -> bool:
        # This sum is never evaluated, and so never sent.
        return super().shows_sums() and is_summed(self.collective("all_sum", mx.zeros(1)))

    def send(self, x: mx.array, dst: int) -> mx.array:
        return mx.distributed.send(x, dst, group=self._group, stream=self.stream)

    def recv(self, shape: tuple[int, ...], dtype: mx.Dtype, src: int) -> mx.array:
        return mx.distributed.recv(shape, dtype, src, group=self._group, stream=self.stream)


def connect(group: Group | None, timeout: float) -> Transport:
    """For `group`, or the world. Refuses to be alone where a launcher started several ranks."""
    if group is None or (group.size() == 1 and not isinstance(group, Transport)):
        world = join_world(timeout)
        launched = launched_ranks()
        if launched > 1 and world.size() == 1 and not isinstance(world, Transport):
            raise ClusterError(
                f"The launcher started at least {launched} ranks, but MLX's group has 1, so each "
                "would train alone. Check that the backend given to mlx.launch is available on "
                "every machine (for MPI, set MLX_MPI_LIBNAME), then run sharded_optim.doctor."
            )
        if group is None:
            group = world
    return group if isinstance(group, Transport) else MlxTransport(group)
