"""The order of the collectives.

Collectives match by order alone, and MLX does not evaluate in call order. So every one that
goes into a graph hangs on one chain of `mx.depends`, on one stream. The *schedule* is a hash of
those that the ranks have not yet compared, or 0 if there are none.
"""

import contextlib
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx

from ..compat.scheduling import depends, link_after

_SHORTCUT = 16


class Chain:
    """One process's order of collectives.

    It is `untouched` after a `restart`. Each collective makes it longer, and leaves it `pending`
    until a meeting takes the schedule or the ranks `evaluate` it together.
    """

    def __init__(self, stream: mx.Stream) -> None:
        self._stream = stream
        self.restart(mx.array(0))

    @property
    def tail(self) -> mx.array:
        """A scalar that is available only after every collective issued so far."""
        return self._tail

    @property
    def pending(self) -> bool:
        return bool(self._schedule)

    @property
    def untouched(self) -> bool:
        """Whether nothing has been put on the chain since it was restarted."""
        return not self._length

    def restart(self, link: mx.array) -> None:
        """Drop what has been issued, and go on from `link`."""
        self._tail = link
        self._schedule = 0
        self._length = 0
        self._marks: list[mx.array] = []
        # On the compute stream: the scalar of the latest hand-over from the transfers' stream.
        self.turn = link

    def take_schedule(self) -> int:
        schedule, self._schedule = self._schedule, 0
        return schedule

    def evaluate(self, *arrays: Any) -> None:
        """All ranks: run collectives now, which leaves nothing for a meeting to compare."""
        mx.eval(*arrays)
        self._schedule = 0

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Nothing will wait for collectives issued here, so they run only if evaluated."""
        before = dict(vars(self))
        yield
        vars(self).update(before)

    def note(self, *what: object) -> None:
        self._schedule = zlib.crc32(repr(what).encode(), self._schedule) or 1

    def follow(self, arrays: Sequence[mx.array]) -> None:
        """Put later collectives after `arrays`."""
        with mx.stream(self._stream):
            self._extend(depends([self._tail], arrays or [self._tail])[0])

    def enter(self, array: mx.array) -> mx.array:
        """A collective's input, held back until the previous collective is done."""
        # `mx.depends` runs on the stream of its first input, which must not be the GPU's.
        return depends([self._tail, mx.stop_gradient(array)], [self._tail])[1]

    def leave(self, array: mx.array) -> mx.array:
        """A collective's result, for which the next collective will wait."""
        # The link is a sibling of the result, so the chain never keeps a large buffer alive.
        link, array = depends([self._tail, mx.stop_gradient(array)], [self._tail])
        self._extend(link)
        return array

    def _extend(self, link: mx.array) -> None:
        """Make `link` the tail. Now and then, add shortcuts to earlier links, furthest first.

        MLX walks graphs recursively, and a large model's chain would overflow its stack.
        """
        self._length += 1
        if self._length % _SHORTCUT == 0:
            # A binary counter: a mark stands for 1, 2, 4... runs of links.
            count = self._length // _SHORTCUT
            link = link_after([*self._marks, link])
            self._marks = [*self._marks[: count.bit_count() - 1], link]
        self._tail = link
