"""What rank 0 prints, in the manner of mlx-lm's own display."""

import contextlib
import datetime
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import mlx.core as mx
from rich.box import ROUNDED
from rich.console import Console
from rich.markup import escape
from rich.panel import Panel

from sharded_lm.inputs.errors import printable
from sharded_optim import ShardedOptimizer
from sharded_optim.integration import Handle, progress, size_text

_SECONDS_BETWEEN_BARS = 2.0
_SECONDS_OF_SILENCE = 30.0
_BAR = 20


def _print(renderable: object, wrap: bool = False) -> None:
    if mx.distributed.init().rank() == 0:
        console = Console(highlight=False)
        console.width = max(console.width, 100)
        console.print(renderable, soft_wrap=not wrap)


def say(verb: str, text: str) -> None:
    _print(f"  [bold green]{verb}[/]  [grey50]{escape(printable(text))}[/]")


def summary(optimizer: ShardedOptimizer, accumulation: int, passes: int) -> None:
    """An update has `accumulation` micro-batches, in so many gradient `passes`."""
    handle = Handle(optimizer)
    ours, stock = handle.costs(passes), handle.costs(accumulation, sharded=False)
    stage = f"{optimizer.stage}"
    if ours.kept_units:
        stage += f" · {ours.kept_units} units kept"
    if handle.tile_tokens:
        stage += f" · tiles of {handle.tile_tokens:,} tokens"
    memory = (
        f"{size_text(ours.held.total)} · stock, unsharded: {size_text(stock.held.total)} · before "
        "activations"
    )
    rows = {"stage": stage, "memory": memory}
    if handle.cluster.size > 1:
        rows = {
            "ranks": f"{handle.cluster.size} · {handle.cluster.comm.backend.name} backend",
            "stage": stage,
            "memory per rank": memory,
            "sent per step": f"{size_text(ours.bytes_sent / accumulation)} · stock: "
            f"{size_text(stock.bytes_sent / accumulation)} · bytes from each rank",
        }
    width = max(map(len, rows))
    body = "\n".join(f"  {key:<{width}}   [bold]{value}[/]" for key, value in rows.items())
    title = "[bold magenta]sharded-optim[/]"
    panel = Panel.fit(
        body, ROUNDED, title=title, title_align="left", border_style="blue", padding=(0, 2)
    )
    _print(panel, wrap=True)


def _bar(fraction: float) -> str:
    full = int(fraction * _BAR)
    return f"[blue]{'█' * full}{'░' * (_BAR - full)} {fraction:4.0%}[/]"


def _ranking(scores: Mapping[str, float]) -> str:
    if "accuracy" not in scores:
        return ""
    return f"  margin {scores['margin']:6.3f}  right {scores['accuracy']:4.0%}"


class Figures(NamedTuple):
    loss: float
    tokens_per_second: float
    peak: int  # The most bytes that any rank has held.
    others: Mapping[str, float]


class Progress:
    """A line for each report, and one in any long silence. Lines suit a launcher's pipe too."""

    def __init__(self, done: int, iters: int) -> None:
        self._iters, self._shown = iters, time.monotonic()
        # The iterations computed so far. A pass may be a part of one, or several.
        self._computed = float(done)
        # The pace is taken from the end of the first pass, which is slow, once there is a second.
        self._marks = [(self._computed, self._shown)]
        self._width = len(f"{iters:,}")

    def stepped(self, earlier: int, iterations: float) -> None:
        """A pass that is worth so many `iterations` has followed the `earlier` ones."""
        self._computed = max(self._computed, earlier) + iterations
        if len(self._marks) == 1:
            self._marks.append((self._computed, time.monotonic()))
        if time.monotonic() - self._shown > _SECONDS_OF_SILENCE:
            self.trained(int(self._computed))

    def trained(self, iteration: int, figures: Figures | None = None) -> None:
        computed = max(self._computed, iteration)
        first, then = next(mark for mark in reversed(self._marks) if mark[0] < computed)
        seconds = (time.monotonic() - then) / (computed - first) * (self._iters - computed)
        text = " " * 43
        if figures:
            speed = figures.tokens_per_second
            text = f"loss [bold]{figures.loss:6.3f}[/]  "
            text += f"{speed:8,.0f} tok/s" if speed >= 10 else f"{speed:8.2g} tok/s"
            text += f"  peak {size_text(figures.peak):>9}{_ranking(figures.others)}"
        left = datetime.timedelta(seconds=max(0, round(seconds)))
        self._line(iteration, f"{text}  {_bar(iteration / self._iters)}  [grey50]{left} left[/]")

    def validated(self, iteration: int, scores: Mapping[str, float]) -> None:
        text = f"[bold]{scores['loss']:6.3f}[/]{_ranking(scores)}"
        self._line(iteration, f"[bold magenta]val[/]  {text}")

    def _line(self, iteration: int, text: str) -> None:
        self._shown = time.monotonic()
        _print(f"  [grey50]iter {iteration:>{self._width},}/{self._iters:,}[/]  {text}")


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    """Print a bar every few seconds of a load or save. Lines suit a launcher's pipe too."""
    shown = time.monotonic()

    def show(verb: str, fraction: float) -> None:
        nonlocal shown
        if fraction == 0:
            shown = time.monotonic()
        elif time.monotonic() - shown > _SECONDS_BETWEEN_BARS:
            shown = time.monotonic()
            _print(f"  [bold blue]{verb}[/]  {_bar(fraction)}")

    token = progress.listener.set(show)
    try:
        yield
    finally:
        progress.listener.reset(token)
