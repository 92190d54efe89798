"""Lets a front end show how far a long load or save has come."""

from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

# Called with a short verb and the fraction done.
listener: ContextVar[Callable[[str, float], None] | None] = ContextVar("listener", default=None)


def report(verb: str, fraction: float) -> None:
    if tell := listener.get():
        tell(verb, fraction)


def track(verb: str, items: Collection[T]) -> Iterator[T]:
    for done, item in enumerate(items):
        report(verb, done / len(items))
        yield item
    report(verb, 1.0)
