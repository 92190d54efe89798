"""Fine-tunes every block of a small model on two ranks, and compares the peak with stock's.

Stock mlx-lm answers a question before and after. Arguments go to `sharded_lm.lora`, after those of
`full.yaml`.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
RANKS, BAR = 2, 40
JOB = ["-c", str(HERE / "full.yaml"), "--data", str(HERE / "data")]
JOB += ["--iters", "16", "--val-batches", "1", "--steps-per-report", "1"]
OURS = ["--zero-stage", "3", "--offload", "all", "--keep-checkpoints", "0"]
if sys.platform == "linux":  # A CPU is quick only in float32.
    OURS += ["--compute-dtype", "float32"]
# Stock reaches its peak in its second step.
STOCK = ["--zero-stage", "0", "--iters", "2"]
# Names the file in which a rank leaves its peak.
PEAK = "SHARDED_DEMO_PEAK"


def on_a_rank() -> None:
    import mlx.core as mx

    from sharded_lm import lora

    lora.main(sys.argv[1:])
    Path(os.environ[PEAK]).write_text(str(mx.get_peak_memory()))


def for_shared_cores(scratch: Path) -> dict[str, str]:
    """On Linux: an environment in which ranks multiply quickly, and sleep while they wait."""
    if sys.platform != "linux" or not shutil.which("g++"):
        return {}
    inputs = [HERE / "benchmarks" / "sleeper.cpp"]
    libraries = Path(np.__file__).parents[1] / "numpy.libs"
    if openblas := list(libraries.glob("libscipy_openblas64_*.so")):
        inputs += [HERE / "quick_blas.cpp", openblas[0], f"-Wl,-rpath,{libraries}"]
    library = scratch / "shared_cores.so"
    subprocess.run(["g++", "-shared", "-fPIC", *inputs, "-o", library], check=True)
    preload = f"{library} {os.environ.get('LD_PRELOAD', '')}"
    return {"LD_PRELOAD": preload, "OPENBLAS_NUM_THREADS": "1"}


def write_hostfile(path: Path) -> None:
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(RANKS)]
    path.write_text(json.dumps([[f"127.0.0.1:{probe.getsockname()[1]}"] for probe in probes]))
    for probe in probes:
        probe.close()


def peak_of(job: list[str], scratch: Path, environment: dict[str, str]) -> int:
    """Run the job, and return the worst rank's peak.

    `mlx.launch` would start the ranks just so, but it spins on a core and hides their failures.
    """
    write_hostfile(hostfile := scratch / "hosts.json")
    peaks, ranks = [scratch / f"peak{rank}" for rank in range(RANKS)], []
    try:
        for rank, peak in enumerate(peaks):
            own = {"MLX_RANK": str(rank), "MLX_HOSTFILE": str(hostfile), PEAK: str(peak)}
            command = [sys.executable, __file__, *job]
            ranks.append(subprocess.Popen(command, env=os.environ | environment | own))
        while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
            time.sleep(0.1)
    finally:
        for process in ranks:
            process.kill()
    if failed := [str(rank) for rank, status in enumerate(statuses) if status]:
        sys.exit(f"The demo failed on rank {' and '.join(failed)}.")
    return max(int(peak.read_text()) for peak in peaks)


def answer(question: str, model: str, adapters: str | None) -> str:
    import mlx_lm

    loaded, tokenizer, *_ = mlx_lm.load(model, adapter_path=adapters)
    text = mlx_lm.generate(loaded, tokenizer, f"{question}\nA:", max_tokens=12)
    return text.strip().partition("\n")[0]


def bars(title: str, rows: dict[str, float], unit: str) -> None:
    print(f"\n{title}")
    for name, value in rows.items():
        print(f"  {name:<16}{'█' * round(BAR * value / max(rows.values())):<{BAR}}  {value:{unit}}")


def main() -> None:
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    from sharded_lm.inputs import options

    job = [*JOB, *OURS, *sys.argv[1:]]
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        environment = for_shared_cores(scratch)
        ours = peak_of(job, scratch, environment)
        print("\nTwo steps of the same job under stock mlx-lm, for its peak:", flush=True)
        as_stock = [*JOB, *sys.argv[1:], *STOCK, "--adapter-path", str(scratch / "stock")]
        stock = peak_of(as_stock, scratch, environment)

    args = options.parse(job)
    lines = Path(args.adapter_path, "metrics.jsonl").read_text().splitlines()
    losses = {f"iteration {row['iteration']}": row["loss"] for row in map(json.loads, lines)}
    bars("Training loss", losses, ".2f")
    peaks = {"stock mlx-lm": stock / 1e6, "sharded-optim": ours / 1e6}
    bars("Peak memory on each rank, MB", peaks, ".0f")

    row = json.loads((HERE / "data" / "test.jsonl").read_text().splitlines()[0])
    question = row["text"].partition("\n")[0]
    print(f"\nStock mlx-lm answers a question from the test data.\n  {question}")
    for name, adapters in (("before", None), ("after", args.adapter_path)):
        print(f"  {name:<8}{answer(question, args.model, adapters)}", flush=True)


if __name__ == "__main__":
    on_a_rank() if PEAK in os.environ else main()
