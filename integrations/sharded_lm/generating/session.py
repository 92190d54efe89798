"""What stands in for `load` and `generate` in mlx-lm's command."""

import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import mlx.core as mx
from mlx.nn import Module
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache

from sharded_lm.compat import caches
from sharded_lm.generating import loading
from sharded_lm.generating.budget import Shares, share_out
from sharded_lm.generating.loading import Layer
from sharded_lm.generating.needs import Needs, needs_of, stock
from sharded_lm.generating.streaming import Lender, Streamed
from sharded_lm.inputs.errors import InputError
from sharded_optim.integration import (
    Locator,
    MemoryLimit,
    Reader,
    can_read_graphs,
    check_mlx_for_the_disk,
    size_text,
)

# With `--max-tokens -1`, the KV cache gets room for so many.
_ENDLESS_TOKENS = 4096


class Session:
    """Loads a model, and any draft model, with no values. The prompt then decides what is kept."""

    def __init__(self, budget: int | None, cleanup: ExitStack) -> None:
        check_mlx_for_the_disk()
        self._budget, self._cleanup = budget, cleanup
        self._locator, self._reader = Locator(), Reader()
        cleanup.callback(self._reader.close)
        self._lender = Lender(self._reader)
        self._models: list[Streamed] = []

    def load(self, name: str, **keywords: Any) -> Any:
        loaded, layers = loading.load(name, self._locator, **keywords)
        self._models.append(Streamed(loaded[0], layers, self._lender, self._reader))
        return loaded

    def generate(self, model: Module, tokenizer: Any, prompt: Sequence[int], **options: Any) -> Any:
        if not len(prompt):
            raise InputError("--prompt: it is empty; give some text")
        width = options["num_draft_tokens"] + 1 if len(self._models) > 1 else 1
        needs = self._needs(len(prompt), width, options)
        layers = [layer for own in self._models for layer in own.layers if not layer.is_kept]
        others = [array for own in self._models for array in _arrays_in(own.model)]
        shares = share_out(self._budget, layers, others, needs)

        self._cleanup.enter_context(MemoryLimit(shares.budget))
        if mx.default_device().type == mx.cpu:
            self._cleanup.callback(mx.set_cache_limit, mx.set_cache_limit(shares.cpu_cache))
        self._derive(layers, shares)
        loading.evaluate(others + caches.arrays_of(options["prompt_cache"]))
        for layer in layers:
            if layer not in shares.streamed and not layer.is_kept:
                layer.keep(self._reader)
        for own in self._models:
            own.unpaced_tokens = 0 if shares.is_paced else width

        total = sum(layer.nbytes for layer in layers) + sum(array.nbytes for array in others)
        self._tell_speed(shares, total)
        if options["max_tokens"] < 0:
            _tell(f"The KV cache has room for {_ENDLESS_TOKENS} new tokens, and then takes more.")
        return stock.generate(model, tokenizer, prompt, **options)

    def _needs(self, prompt: int, width: int, options: dict[str, Any]) -> list[Needs]:
        new = options["max_tokens"] if options["max_tokens"] > 0 else _ENDLESS_TOKENS
        saved, has_draft = options["prompt_cache"], len(self._models) > 1
        needs = []
        for own in self._models:
            if saved is None:
                cache = make_prompt_cache(own.model, None if has_draft else options["max_kv_size"])
            elif has_draft:
                count = len(own.model.layers)
                cache, saved = saved[:count], saved[count:]
            else:
                cache = saved
            needs.append(needs_of(own, cache, prompt, new, width, options))
        if has_draft:  # It runs once for each token that it drafts.
            needs[1].read = {layer: n * (width - 1) for layer, n in needs[1].read.items()}
        return needs

    def _derive(self, layers: Sequence[Layer], shares: Shares) -> None:
        """In the model's order, since neighbours are often cut from one tensor."""
        folder = tempfile.gettempdir()
        nbytes = sum(array.nbytes for layer in shares.streamed for array in layer.derived.values())
        fix = "set TMPDIR to a folder with room, or use a copy made by mlx_lm.convert"
        if not can_read_graphs():
            _tell(
                "The graphs of this MLX release cannot be read. So the weights are first read "
                "once to find their places, and up to a third of the budget is left for computing. "
                "If a long prompt takes more, lower --prefill-step-size."
            )
        elif nbytes > shutil.disk_usage(folder).free:
            raise InputError(f"{folder} has no room for {size_text(nbytes)} of weights; {fix}")
        elif nbytes:
            _tell(
                f"mlx-lm changes {size_text(nbytes)} of the weights as it loads them, so they are "
                f"first written to {folder}. A copy made by mlx_lm.convert needs no such step."
            )
        for layer in layers:
            if layer in shares.streamed:
                try:
                    layer.place_derived(self._locator)
                except OSError as error:
                    raise InputError(f"cannot write to {folder} ({error}); {fix}") from error
            elif layer.derived:
                layer.keep(self._reader)

    def _tell_speed(self, shares: Shares, total: int) -> None:
        budget = f"the budget of {size_text(shares.budget)}"
        if not self._budget:
            budget = f"the {size_text(shares.budget)} that is free"
        if not shares.streamed:
            speed = "a little less than" if shares.is_paced else "about"
            _tell(
                f"All {size_text(total)} of weights fit in {budget}. Expect {speed} mlx-lm's speed."
            )
            return
        kept = total - sum(layer.nbytes for layer in shares.streamed)
        _tell(
            f"{size_text(kept)} of {size_text(total)} of weights stay in memory, within {budget}."
        )
        read = sum(shares.streamed.values())
        if read < kept / 1000:
            _tell("A token reads next to nothing from the disk. Expect nearly mlx-lm's speed.")
            return
        # Not a table of which a token reads one row: there is no room for all of it.
        most = max(shares.streamed.values())
        places = [
            place
            for layer, nbytes in shares.streamed.items()
            if nbytes
            for place in layer.places.values()
        ]
        rate = self._reader.rate(places, most)
        what = "round of drafted tokens" if len(self._models) > 1 else "token"
        speed = f"{rate / read:.1f} a second" if rate >= read else f"one every {read / rate:.1f} s"
        _tell(
            f"Each {what} reads {size_text(read)} from the disk. At its {size_text(rate)}/s, "
            f"expect about {speed}, or fewer if computing is slow."
        )


def _arrays_in(model: Module) -> list[mx.array]:
    leaves: Any = tree_flatten(model.parameters())
    return list({id(array): array for _, array in leaves}.values())


def _tell(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
