"""How fast a machine is at each kind of work."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import mlx.core as mx

from ..compat.scheduling import paced
from .work import Tasks

KINDS = ("product", "experts", "quantized", "quantized back", "softmax", "curve", "bytes")
# For a Mac that is not at hand: an M1 Max's memory, and a usual SSD. The host's seconds are round
# figures, and matter only to very small models.
_MAC_BANDWIDTH = 400e9
_MAC_DISK = 3e9
_MAC_SECONDS_A_NODE = 1e-6
_MAC_SECONDS_A_PAUSE = 3e-4
_MAC_SECONDS_A_KERNEL = 4e-6
_WIDTH = 1024
_EXPERTS = 8
# Larger than any Mac's cache, so that the memory itself is timed.
_UNCACHED_BYTES = 2**27
# What `probe_speed` may take.
PROBE_BYTES = 2**25
_FEWEST_ROWS, _MOST_ROWS = 16, 4096
_MOST_REPEATS = 64
_LONG_ENOUGH = 0.015  # Seconds.

Kernel = Callable[[mx.array], mx.array]


@dataclass(frozen=True)
class Speeds:
    """One machine's. It is plain data, which may travel as JSON."""

    # By a kind of task and the bytes of an element, as in "product 2": its amount a second.
    rates: dict[str, float]
    # Whether it has a GPU, which computes while the link and the disk work.
    overlaps: bool
    # The host's seconds to build one node of a graph, to queue one, and to wait for the GPU once.
    build: float
    queue: float
    pause: float
    # The disk's bytes a second.
    read: float = _MAC_DISK
    write: float = _MAC_DISK
    # What a GPU takes to start a kernel.
    launch: float = 0.0

    @classmethod
    def of_a_mac(cls, tflops: float) -> "Speeds":
        by_kind = dict.fromkeys(KINDS, tflops * 1e12) | {"bytes": _MAC_BANDWIDTH}
        rates = {f"{kind} {size}": rate for kind, rate in by_kind.items() for size in (2, 4)}
        host = _MAC_SECONDS_A_NODE, _MAC_SECONDS_A_NODE, _MAC_SECONDS_A_PAUSE
        return cls(rates, True, *host, launch=_MAC_SECONDS_A_KERNEL)

    @property
    def tflops(self) -> float:
        """Of half-precision products."""
        return self.rates["product 2"] / 1e12

    def seconds(self, tasks: Tasks) -> float:
        total = 0.0
        for (kind, itemsize, amount, nbytes), count in tasks.items():
            size = 2 if itemsize == 2 else 4
            kinds = ["quantized", "quantized back"] if kind == "quantized either way" else [kind]
            arithmetic = sum(amount / self.rates[f"{one} {size}"] for one in kinds) / len(kinds)
            total += count * max(arithmetic, nbytes / self.rates[f"bytes {size}"])
        return total


def probe_speed() -> float:
    """The default device's FLOPs a second just now, from a moment of products."""
    on_gpu = mx.default_device().type == mx.gpu
    rows, dtype, count = (512, mx.float16, 32) if on_gpu else (128, mx.float32, 2)
    mx.eval(matrix := mx.ones((rows, 4 * rows), dtype))
    products = [matrix @ matrix.T for _ in range(count)]
    began = time.perf_counter()
    mx.eval(products)
    return count * 2 * rows * matrix.size / (time.perf_counter() - began)


def measure_speeds(half: mx.Dtype = mx.bfloat16, room: int = 2**30) -> Speeds:
    """Of the default device, in a second or two and about `room` bytes. The disk is not timed."""
    rates = {}
    for dtype in (half, mx.float32):
        for kind, (kernel, amount) in _kernels(dtype).items():
            rates[f"{kind} {dtype.size}"] = amount * _elements_a_second(kernel, dtype)
    on_gpu = mx.default_device().type == mx.gpu
    if on_gpu:
        rates["bytes 2"] = rates["bytes 4"] = _bandwidth(min(_UNCACHED_BYTES, room // 4))
    build, queue = _seconds_a_node(lambda x: x + x, 2000)
    # `paced` waits twice. The empty nodes that make it wait are counted as nodes too.
    pause = _seconds_a_node(lambda x: paced(x + x), 20)[1] / 2 if on_gpu else 0.0
    # A run of tiny kernels takes the longer of their queueing and their starts.
    launch = min(queue, _MAC_SECONDS_A_KERNEL) if on_gpu else 0.0
    return Speeds(rates, on_gpu, build, queue, pause, launch=launch)


def _bandwidth(nbytes: int) -> float:
    seconds = math.inf
    for _ in range(3):
        mx.eval(x := mx.zeros(max(1, nbytes // 4)))
        began = time.perf_counter()
        for _ in range(_MOST_REPEATS):
            x = -x
        mx.eval(x)
        seconds = min(seconds, time.perf_counter() - began)
    return 2 * _MOST_REPEATS * x.nbytes / seconds


def _kernels(dtype: mx.Dtype) -> dict[str, tuple[Kernel, float]]:
    """One of each kind, and its amount for each element that it is given."""
    weights = mx.full((_WIDTH, _WIDTH), 1 / _WIDTH, dtype)
    packed = mx.full((_WIDTH, _WIDTH // 8), 0x11111111, mx.uint32)
    scales = mx.full((_WIDTH, _WIDTH // 64), 0.5 / _WIDTH, dtype)
    mx.eval(weights, packed, scales)

    # The CPU takes the rows of an expert one at a time, and only in float32. A GPU is slower on a
    # few rows for each of several experts than on all of them for one.
    on_gpu = mx.default_device().type == mx.gpu
    expert = mx.stack([weights] * _EXPERTS) if on_gpu else weights[None].astype(mx.float32)
    mx.eval(expert)

    def through_an_expert(x: mx.array) -> mx.array:
        chosen = mx.arange(len(x), dtype=mx.uint32) * len(expert) // len(x)
        rows = mx.gather_mm(
            x[:, None], expert.swapaxes(1, 2), rhs_indices=chosen, sorted_indices=True
        )
        return rows.squeeze(1)

    def quantized(transpose: bool, x: mx.array) -> mx.array:
        return mx.quantized_matmul(x, packed, scales, scales, transpose, group_size=64, bits=4)

    return {
        "product": (lambda x: x @ weights.T, 2 * _WIDTH),
        "experts": (through_an_expert, 2 * _WIDTH),
        "quantized": (partial(quantized, True), 2 * _WIDTH),
        "quantized back": (partial(quantized, False), 2 * _WIDTH),
        "softmax": (lambda x: mx.softmax(x, axis=-1, precise=True), 1),
        "curve": (mx.sigmoid, 1),
        "bytes": (lambda x: x * x, 3 * dtype.size),
    }


def _elements_a_second(kernel: Kernel, dtype: mx.Dtype) -> float:
    """On more and more work, until that takes long enough to time."""
    rows, repeats = _FEWEST_ROWS, 1
    # A GPU reaches its speed only on large arrays, and a kernel with no weights has no other.
    if mx.default_device().type == mx.gpu and _timed(kernel, rows, 1, dtype) < _LONG_ENOUGH:
        rows = _WIDTH // 2
    while (seconds := _timed(kernel, rows, repeats, dtype)) < _LONG_ENOUGH:
        if rows < _MOST_ROWS:
            rows = min(_MOST_ROWS, 4 * rows)
        elif repeats < _MOST_REPEATS:
            repeats *= 4
        else:
            break
    # A kernel's first use on a GPU also compiles it.
    return rows * _WIDTH * repeats / min(seconds, _timed(kernel, rows, repeats, dtype))


def _timed(kernel: Kernel, rows: int, repeats: int, dtype: mx.Dtype) -> float:
    given = x = mx.ones((rows, _WIDTH), dtype)
    mx.eval(given)
    for _ in range(repeats):
        x = kernel(x)
    began = time.perf_counter()
    mx.eval(x)
    return time.perf_counter() - began


def _seconds_a_node(kernel: Kernel, count: int) -> tuple[float, float]:
    """To build and to evaluate it on one number: the best of three tries."""
    build = evaluate = math.inf
    for _ in range(3):
        x, began = mx.array(0.0), time.perf_counter()
        for _ in range(count):
            x = kernel(x)
        built = time.perf_counter()
        mx.eval(x)
        build, evaluate = min(build, built - began), min(evaluate, time.perf_counter() - built)
    return build / count, evaluate / count
