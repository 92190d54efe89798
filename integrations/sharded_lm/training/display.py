"""What rank 0 prints, in the manner of mlx-lm's own display."""

import contextlib
import time
from collections.abc import Iterator

import mlx.core as mx
from rich.box import ROUNDED
from rich.console import Console
from rich.markup import escape
from rich.panel import Panel

from sharded_optim import ShardedOptimizer
from sharded_optim.integration import Handle, progress, size_text

_SECONDS_BETWEEN_BARS = 2.0
_BAR = 30


def _print(renderable: object, wrap: bool = False) -> None:
    if mx.distributed.init().rank() == 0:
        console = Console(highlight=False)
        console.width = max(console.width, 100)
        console.print(renderable, soft_wrap=not wrap)


def say(verb: str, text: str) -> None:
    _print(f"  [bold green]{verb}[/]  [grey50]{escape(text)}[/]")


def summary(optimizer: ShardedOptimizer, accumulation: int) -> None:
    handle = Handle(optimizer)
    ours, stock = handle.costs(accumulation), handle.costs(accumulation, sharded=False)
    kept = ours.kept_units
    rows = {
        "ranks": f"{handle.cluster.size} · {handle.cluster.comm.backend.name} backend",
        "stage": f"{optimizer.stage}" + (f" · {kept} units kept" if kept else ""),
        "memory per rank": f"{size_text(ours.held.total)} · stock, unsharded: "
        f"{size_text(stock.held.total)} · before activations",
        "sent per step": f"{size_text(ours.bytes_sent / accumulation)} · stock: "
        f"{size_text(stock.bytes_sent / accumulation)} · bytes from each rank",
    }
    width = max(map(len, rows))
    body = "\n".join(f"  {key:<{width}}   [bold]{value}[/]" for key, value in rows.items())
    title = "[bold magenta]sharded-optim[/]"
    panel = Panel(
        body, ROUNDED, title=title, title_align="left", border_style="blue", padding=(0, 2)
    )
    _print(panel, wrap=True)


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    """Print a bar every few seconds of a load or save. Lines suit a launcher's pipe too."""
    shown = time.monotonic()

    def show(verb: str, fraction: float) -> None:
        nonlocal shown
        if fraction == 0:
            shown = time.monotonic()
        elif time.monotonic() - shown > _SECONDS_BETWEEN_BARS:
            shown, full = time.monotonic(), int(fraction * _BAR)
            _print(
                f"  [bold blue]{verb}[/]  [blue]{'█' * full}{'░' * (_BAR - full)} {fraction:4.0%}"
            )

    token = progress.listener.set(show)
    try:
        yield
    finally:
        progress.listener.reset(token)
