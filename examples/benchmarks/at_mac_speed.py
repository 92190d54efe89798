"""Runs of `sharded_lm.lora` on the stand-in for Metal, with a Mac's speeds.

Its GPU allocates for large kernels, skips their arithmetic and takes the time that they would. The
link, the disk and the host are real. It needs root, for a slowed link and for a RAM disk.
"""

import contextlib
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from itertools import cycle, pairwise, product
from pathlib import Path
from unittest import mock

import mlx.core as mx
import psutil

from examples.benchmarks.hosts import Host, launch, slow_link
from sharded_lm import lora
from sharded_lm.planning import auto
from sharded_lm.training.reports import Reports
from sharded_lm.training.run import Run
from tests.support.cluster import ROOT
from tests.support.skipping import SKIPPING, skip_checks
from tests.support.tiny_model import write_model

MARK = "measured: "
# A virtual machine's first touch of a page can be slower than the link. So a rank touches its heap
# beforehand, and never gives it back.
_KEEP_THE_HEAP = (
    "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0xffffffffff"
)
# 0.30B parameters.
MODEL = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 24}
MODEL |= {"num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 32000}
MODEL |= {"torch_dtype": "bfloat16"}


@dataclass(frozen=True)
class Speeds:
    tflops: float = 4.5
    link_gbits: float | None = None  # With a link there are two ranks.
    disk: float = 3e9

    @property
    def ranks(self):
        return 2 if self.link_gbits else 1

    def __str__(self):
        link = f"{self.link_gbits:g} Gbit/s" if self.link_gbits else "one rank"
        return f"{self.tflops:g} TFLOP/s, {link}, {self.disk / 1e9:g} GB/s"


@dataclass(frozen=True)
class Measured:
    """Of one update in the steady state, on rank 0."""

    seconds: float
    compute: float  # The GPU's busy seconds: those of the whole launch, over its updates.
    sent: float
    read: float
    written: float
    peak: int


class Bench:
    """A folder on the RAM disk, with the models and the libraries that runs share."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self._models = {}
        self._preloads = []
        for source in ("examples/benchmarks/sleeper.cpp", "tests/standin/disk_rate.cpp"):
            self._preloads.append(str(self.folder / f"{Path(source).stem}.so"))
            compiler = ["g++", "-shared", "-fPIC", ROOT / source, "-o", self._preloads[-1]]
            subprocess.run(compiler, check=True)

    def inputs(self, lengths, **config):
        """The flags for a model, and for rows that have about these numbers of tokens."""
        key = json.dumps(config, sort_keys=True)
        if key not in self._models:
            folder = self.folder / f"model{len(self._models)}"
            self._models[key] = write_model(folder, flat=mx.default_device() == mx.gpu, **config)
        data = Path(tempfile.mkdtemp(dir=self.folder))
        # The tokenizer has no merges for this character, and adds one token at the end.
        starts = cycle(map("".join, product("^|{}~", repeat=3)))  # So that they share no prefix.
        texts = (start + "~" * (tokens - 4) for start, tokens in zip(starts, lengths))
        rows = (json.dumps({"text": text}) + "\n" for text in texts)
        (data / "train.jsonl").write_text("".join(rows))
        return ["--train", "--model", str(self._models[key]), "--data", str(data)]

    def run(self, flags, speeds, heap=0):
        """With no `speeds`, one rank does the real arithmetic. `heap` is about a rank's peak."""
        return self.run_each([(flags, None)], speeds, heap)[0]

    def run_each(self, jobs, speeds, heap=0):
        """In one launch. Each job is its flags and perhaps a choice, in the place of its own."""
        with contextlib.ExitStack() as stack:
            out = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=self.folder)))
            (out / "log").touch()
            hosts, env = [Host()], {}
            if speeds:
                env = SKIPPING | {"MLX_STANDIN_DELAY": 0, "MLX_STANDIN_TFLOPS": speeds.tflops}
                env |= {"DISK_RATE": speeds.disk, "LD_PRELOAD": " ".join(self._preloads)}
                env |= {"MLX_STANDIN_LOG": out / "log", "MLX_STANDIN_MEMORY": 2**35}
            if heap:
                env |= {"GLIBC_TUNABLES": _KEEP_THE_HEAP, "HEAP": int(heap)}
            if speeds and speeds.link_gbits:
                hosts = stack.enter_context(slow_link(f"{speeds.link_gbits}gbit", "256kb"))
            places = ["--adapter-path", str(out / "adapters"), "--offload-dir", str(out)]
            places += ["--keep-checkpoints", "0"]
            listed = [([*flags, *places], choice and asdict(choice)) for flags, choice in jobs]
            command = ["env", *(f"{name}={value}" for name, value in env.items())]
            output = launch(
                hosts, [*command, sys.executable, "-m", __name__, json.dumps(listed)], 900
            )
            log = [json.loads(line) for line in (out / "log").read_text().splitlines()]
        found = [json.loads(part.splitlines()[0]) for part in output.split(MARK)[1:]]
        updates = sum(one.pop("updates") for one in found)
        compute = max([0, *(line["busy_seconds"] for line in log)]) / updates
        return [Measured(compute=compute, **one) for one in found]


@contextlib.contextmanager
def bench():
    with tempfile.TemporaryDirectory() as folder:
        # With small pages, a RAM disk may itself be slower than a Mac's SSD.
        subprocess.run(["mount", "-t", "tmpfs", "-o", "huge=always", "none", folder], check=True)
        try:
            yield Bench(folder)
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


def on_a_rank(flags, choice):
    """The first update is left out, since it traces and compiles."""
    marks, reach = [], Reports.reach

    def marking(reports, iteration):
        if iteration % reports._schedule.accumulation == 0:
            files, link = psutil.Process().io_counters(), psutil.net_io_counters()
            marks.append(
                [time.perf_counter(), link.bytes_sent, files.read_chars, files.write_chars]
            )
        return reach(reports, iteration)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Reports, "reach", marking))
        # The last save would not be timed.
        stack.enter_context(mock.patch.object(Run, "_end", lambda _: None))
        if choice:
            stack.enter_context(mock.patch.object(auto, "_ask_child", lambda *_: choice))
            stack.enter_context(mock.patch.object(auto, "_measure", lambda *_: ([], 0)))
        lora.run(flags)
    steps = [[b - a for a, b in zip(*pair)] for pair in pairwise(marks)]
    found = dict(zip(("seconds", "sent", "read", "written"), map(statistics.median, zip(*steps))))
    if mx.distributed.init().rank() == 0:
        print(MARK + json.dumps(found | {"updates": len(marks), "peak": mx.get_peak_memory()}))


def main(jobs):
    if "MLX_STANDIN_SKIP_ABOVE" in os.environ:
        skip_checks()
    _ = len(b"x" * int(os.environ.get("HEAP", 0)))
    for job in jobs:
        on_a_rank(*job)
        gc.collect()
        mx.enable_compile()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
