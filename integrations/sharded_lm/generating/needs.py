"""What a generation needs besides its weights, from tracing it with stand-ins for them."""

import copy
import importlib
import math
import weakref
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from sharded_lm.compat import caches
from sharded_lm.compat.layers import Use
from sharded_lm.generating.loading import Layer
from sharded_lm.generating.streaming import Lender, Streamed
from sharded_optim.integration import added_bytes, can_read_graphs

# The package `mlx_lm` has a function of this module's name.
stock: Any = importlib.import_module("mlx_lm.generate")
# For activations that Python's variables keep alive, and that no layer takes or gives.
_ACTIVATION_MARGIN = 1.5
# Sampling sorts and sums the logits in float32.
_SAMPLING_BYTES_PER_LOGIT = 40


@dataclass
class Needs:
    """Bytes, for one model."""

    cache: int  # The KV cache at its largest.
    paced: int  # The peak of cache and activations, if each layer is evaluated in turn.
    unpaced: int  # The same, if only the prompt is evaluated so.
    held: Mapping[Layer, int]  # The most of a layer that one call holds.
    read: Mapping[Layer, int]  # What a generated token reads of a layer.


class _OnPaper(Lender):
    """Reads and evaluates nothing, and notes what it would have."""

    def __init__(self) -> None:
        self.pending = []
        self.held: Counter[Layer] = Counter()
        self.begin()

    def begin(self) -> None:
        self.rounds: list[list[mx.array]] = []
        self._settled: list[weakref.ref[mx.array]] = []
        self.stand_ins: list[mx.array] = []
        self.read: Counter[Layer] = Counter()

    def settle(self, arrays: list[mx.array]) -> None:
        # What the model's Python still refers to stays in memory, though the graph is done with it.
        earlier = [array for ref in self._settled if (array := ref()) is not None]
        alive = {id(array): array for array in (*earlier, *arrays)}.values()
        self._settled = [weakref.ref(array) for array in alive]
        self.rounds.append([copy.copy(array) for array in alive])

    def fetch(self, layer: Layer, use: Use, args: Any) -> tuple[dict[str, mx.array], Any]:
        rows = layer.rows
        if use is not Use.WHOLE:
            rows = min(rows, args[1 if use is Use.EXPERTS else 0].size)
        nbytes = layer.nbytes * rows // layer.rows
        self.read[layer] += nbytes
        is_sorted = use is Use.EXPERTS and args[2]
        self.held[layer] = max(self.held[layer], layer.nbytes if is_sorted else nbytes)
        # These take no memory even if the model evaluates something as it goes.
        arrays = {
            key: mx.broadcast_to(mx.zeros((), dtype), shape)
            for key, (shape, dtype) in layer.outline.items()
        }
        self.stand_ins += arrays.values()
        return arrays, args


def needs_of(
    streamed: Streamed, cache: Any, prompt: int, new: int, width: int, options: Mapping[str, Any]
) -> Needs:
    """For `prompt` tokens and then `new` more, `width` in a call. `cache` is left as it is."""
    real, paper = streamed.lender, _OnPaper()
    streamed.lender = paper
    try:
        return _Trace(streamed, paper, copy.deepcopy(cache), options).run(prompt, new, width)
    finally:
        streamed.lender = real


class _Trace:
    """The model's calls in one generation, with lazy arrays only."""

    def __init__(
        self, streamed: Streamed, paper: _OnPaper, cache: Any, options: Mapping[str, Any]
    ) -> None:
        self._model, self._paper, self._cache = streamed.model, paper, cache
        self._options = options
        self._before: list[mx.array] = []

    def run(self, prompt: int, new: int, width: int) -> Needs:
        step = self._options["prefill_step_size"]
        chunks = [min(step, prompt - 1 - start) for start in range(0, prompt - 1, step)]
        prompt_peak = largest_cache = 0
        for index, tokens in enumerate(chunks):
            self._call(tokens)
            held = caches.bytes_of(self._cache)
            largest_cache = max(largest_cache, held, caches.bytes_of(self._before))
            # The last may be short, so the one before it can take the most.
            if index >= len(chunks) - 2:
                grown = max(0, held - caches.bytes_of(self._before))
                activations = max(0, self._added([], paced=True) - grown)
                peak = largest_cache + int(activations * _ACTIVATION_MARGIN)
                prompt_peak = max(prompt_peak, peak)

        logits = self._call(width)
        by_layer = [caches.bytes_after(entry, new) for entry in self._cache]
        # A layer's cache is copied as it grows, and MLX may have queued the next layer's too.
        steady = sum(by_layer) + 2 * max(by_layer, default=0)
        steady += logits.size * _SAMPLING_BYTES_PER_LOGIT
        grown = max(0, caches.bytes_of(self._cache) - caches.bytes_of(self._before))
        peaks = []
        for paced in (True, False):
            activations = max(0, self._added([logits], paced) - grown)
            peaks.append(max(prompt_peak, steady + math.ceil(activations * _ACTIVATION_MARGIN)))
        cache = max(largest_cache, sum(by_layer))
        return Needs(cache, peaks[0], max(peaks), self._paper.held, self._paper.read)

    def _call(self, tokens: int) -> mx.array:
        self._paper.begin()
        # Copies, because a cache is written in place.
        self._before = [copy.copy(array) for array in caches.arrays_of(self._cache)]
        logits: mx.array = self._model(mx.zeros((1, tokens), mx.int32), cache=self._cache)
        names = ("quantized_kv_start", "kv_group_size", "kv_bits")
        stock.maybe_quantize_kv_cache(self._cache, *(self._options[name] for name in names))
        return logits

    def _added(self, results: list[mx.array], paced: bool) -> int:
        if not can_read_graphs():
            return 0  # The budget then leaves a fixed share for activations.
        state: Any = tree_flatten(self._model.state)
        weights = [value for _, value in state if isinstance(value, mx.array)]
        return added_bytes(
            [*results, *caches.arrays_of(self._cache)],
            rounds=self._paper.rounds if paced else (),
            kept=weights + self._paper.stand_ins,
            given_up=self._before,
        )
