"""Sharing out the memory between weights, the KV cache, activations and MLX's own cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from sharded_lm.generating.choice import Cost, choose, least_room
from sharded_lm.generating.loading import Layer
from sharded_lm.generating.needs import Needs
from sharded_lm.inputs.errors import InputError
from sharded_optim.integration import can_read_graphs, machine_memory, size_text, unused_memory

# With no budget, this much of what is free is taken.
_SHARE_OF_FREE = 0.9
# Of the memory beyond the least, this much may go on speed in place of weights.
_SHARE_FOR_SPEED = 0.05
# Where MLX's graphs cannot be read, nothing tells what computing takes. This much is left for it.
_SHARE_FOR_ACTIVATIONS = 1 / 3
# A weight, and the tensor of twice its size from which it may be cut.
_COPIES_TO_DERIVE = 3
_CPU_CACHE_BYTES = 2**25
# Loading and tracing leave memory in use that MLX does not count: about half a megabyte a block.
_HOST_BYTES = 2**26
_MOST_SHARE_FOR_HOST = 0.25
# Metal rounds a larger buffer up to whole pages.
_PAGE_BYTES = 2**14
# For that in activations, and for buffers from its cache, which may be two pages too large.
_SPARE_PAGES = 32


@dataclass
class Shares:
    """How a generation uses its budget."""

    budget: int
    streamed: dict[Layer, int]  # The layers that are not kept, and what a token reads of each.
    is_paced: bool  # Whether kept layers too must be evaluated one by one, for every token.
    cpu_cache: int


def share_out(
    asked: int | None, layers: Sequence[Layer], others: Sequence[mx.array], needs: Sequence[Needs]
) -> Shares:
    """`others` are the weights that always stay, and `needs` has an entry for each model."""
    on_gpu = mx.default_device().type == mx.gpu
    budget = min(asked or _free_memory(on_gpu), machine_memory())
    fixed = sum(array.nbytes for array in others)
    if on_gpu:
        sizes = [array.nbytes for array in others] + [n for layer in layers for n in layer.sizes]
        fixed += sum(-nbytes % _PAGE_BYTES for nbytes in sizes if nbytes > _PAGE_BYTES)
        fixed += _SPARE_PAGES * _PAGE_BYTES
    held = {layer: nbytes for own in needs for layer, nbytes in own.held.items()}
    read = {layer: nbytes for own in needs for layer, nbytes in own.read.items()}
    costs = [Cost(layer.nbytes, held.get(layer, 0), read.get(layer, 0)) for layer in layers]

    working = sum(own.paced for own in needs)
    # Weights are derived before the first token, in the memory that generating will then take.
    if can_read_graphs():
        working = max([working, *(layer.bytes_to_derive() for layer in layers)])
    else:
        largest = max((nbytes for layer in layers for nbytes in layer.sizes), default=0)
        working = max(working, _COPIES_TO_DERIVE * largest)
    least = fixed + working + least_room(costs)
    if budget < least:
        raise _too_small(asked, budget, least, sum(own.cache for own in needs), working)

    if not can_read_graphs():
        for_activations = min(budget - least, int(budget * _SHARE_FOR_ACTIVATIONS))
        working, least = working + for_activations, least + for_activations

    for_host = min(_HOST_BYTES, int((budget - least) * _MOST_SHARE_FOR_HOST))
    room = budget - fixed - working - for_host
    beyond_all_weights = room - sum(cost.whole for cost in costs)
    for_speed = beyond_all_weights
    if beyond_all_weights < 0:
        for_speed = int((budget - least) * _SHARE_FOR_SPEED)
    to_unpace = max(0, sum(own.unpaced for own in needs) - working)
    is_paced = to_unpace > for_speed or not can_read_graphs()
    spent = 0 if is_paced else to_unpace
    # A GPU's cache needs no share, since it gives way as the memory limit is reached.
    cpu_cache = 0 if on_gpu else min(_CPU_CACHE_BYTES, for_speed - spent)
    kept = choose(costs, room - spent - cpu_cache)
    streamed = {layer: costs[i].read for i, layer in enumerate(layers) if i not in kept}
    return Shares(budget, streamed, is_paced, cpu_cache)


def _free_memory(on_gpu: bool) -> int:
    has_own_memory = on_gpu and not mx.metal.is_available()
    free = machine_memory() if has_own_memory else unused_memory()
    return int(min(free, machine_memory()) * _SHARE_OF_FREE)


def _too_small(asked: int | None, budget: int, least: int, cache: int, working: int) -> InputError:
    flag = f"--memory-budget {math.ceil(least / 1e6)}MB"
    if least > machine_memory():
        problem = f"this takes {size_text(least)}, and MLX may use {size_text(machine_memory())}"
    elif asked:
        problem = f"--memory-budget: {size_text(budget)} is too small; the least is {flag}"
    else:
        problem = (
            f"only {size_text(budget)} of memory is free; close other programs, or take the least "
            f"that works with {flag}"
        )
    return InputError(
        f"{problem}. Of that, the KV cache takes {size_text(cache)} (less with a lower "
        f"--max-tokens), and computing takes {size_text(working - cache)} (for a "
        "long prompt, less with a lower --prefill-step-size)"
    )
