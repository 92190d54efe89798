"""The benchmarks' models, and the meter that all methods share. Needs neither MLX nor PyTorch."""

import json
import statistics
import time
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Workload:
    layers: int
    width: int
    hidden: int
    vocab: int
    heads: int
    tokens: int
    kv_heads: int = 0
    head_width: int = 64
    architecture: str = "llama"
    dtype: str = "float32"


WORKLOADS = {
    "tiny": Workload(2, 64, 128, 256, 1, tokens=8),
    "speed": Workload(12, 512, 1536, 22000, 8, tokens=128),
    "memory": Workload(48, 256, 1024, 1024, 4, tokens=32),
    "depth": Workload(12, 256, 1024, 256, 4, tokens=32),
    "qwen3-4b": Workload(36, 2560, 9728, 151936, 32, 4, 8, 128, "qwen3", "bfloat16"),
}
MARK = "RESULT "


class Meter:
    """Call `tick` after each step. Only the steady state counts: the later half of the steps.

    Stock's first few steps are slow, while the allocator settles.
    """

    def __init__(self, ranks_here: int) -> None:
        self.ranks_here = ranks_here
        self.times: list[float] = []
        self.sent: list[int] = []

    def tick(self) -> None:
        self.times.append(time.perf_counter())
        self.sent.append(psutil.net_io_counters().bytes_sent)

    def report(self, **figures: float | None) -> None:
        steps = [b - a for a, b in zip(self.times, self.times[1:])]
        seconds = statistics.median(steps[len(steps) // 2 :])
        sent = (self.sent[-1] - self.sent[0]) / (len(self.sent) - 1) / self.ranks_here
        print(
            MARK + json.dumps({"step_seconds": seconds, "bytes_sent": sent} | figures), flush=True
        )
