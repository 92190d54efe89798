"""Fine-tunes every block of a small model on two ranks, and compares the peak with stock's.

Then stock mlx-lm answers a question with the result. Arguments go to `sharded_lm.lora`, after those
of `full.yaml`.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
TOOLS = Path(sys.executable).parent
RANKS, BAR = 2, 40
JOB = ["-c", str(HERE / "full.yaml"), "--data", str(HERE / "data")]
# On a Linux core a step takes half a minute, under stock too.
JOB += ["--iters", "5", "--val-batches", "1", "--steps-per-report", "1"]
OURS = ["--zero-stage", "3", "--offload", "all", "--lean-state"]
# Stock reaches its peak in its second step.
STOCK = ["--zero-stage", "0", "--iters", "2"]
# mlx.launch exits 0 even when a rank fails, so each rank that succeeds leaves its peak here.
PEAKS = "SHARDED_DEMO_PEAKS"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def on_a_rank() -> None:
    import mlx.core as mx

    from sharded_lm import lora

    lora.main(sys.argv[1:])
    Path(os.environ[PEAKS], os.environ["MLX_RANK"]).write_text(str(mx.get_peak_memory()))


def peak_of(job: list[str]) -> int:
    """Run the job, and return the worst rank's peak."""
    with tempfile.TemporaryDirectory() as folder:
        launch = [TOOLS / "mlx.launch", "-n", str(RANKS), "--starting-port", str(free_port())]
        launch += ["--env", f"{PEAKS}={folder}", "--", sys.executable, __file__, *job]
        subprocess.run(launch, input=b"", check=True)
        peaks = [Path(folder, str(rank)) for rank in range(RANKS)]
        if failed := [path.name for path in peaks if not path.exists()]:
            sys.exit(f"The demo failed on rank {' and '.join(failed)}.")
        return max(int(path.read_text()) for path in peaks)


def bars(title: str, rows: dict[str, float], unit: str) -> None:
    print(f"\n{title}")
    for name, value in rows.items():
        print(f"  {name:<16}{'█' * round(BAR * value / max(rows.values())):<{BAR}}  {value:{unit}}")


def main() -> None:
    from sharded_lm.inputs import options

    job = [*JOB, *OURS, *sys.argv[1:]]
    ours, args = peak_of(job), options.parse(job)
    print("\nTwo steps of the same job under stock mlx-lm, for its peak:", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        stock = peak_of([*JOB, *sys.argv[1:], *STOCK, "--adapter-path", scratch])

    lines = Path(args.adapter_path, "metrics.jsonl").read_text().splitlines()
    losses = {f"iteration {row['iteration']}": row["loss"] for row in map(json.loads, lines)}
    bars("Training loss", losses, ".2f")
    peaks = {"stock mlx-lm": stock / 1e6, "sharded-optim": ours / 1e6}
    bars("Peak memory on each rank, MB", peaks, ".0f")

    row = json.loads((HERE / "data" / "test.jsonl").read_text().splitlines()[0])
    question = row["text"].partition("A:")[0] + "A:"
    print(f"\nStock mlx_lm.generate, with the fine-tuned weights:\n{question}", flush=True)
    generate = [TOOLS / "mlx_lm.generate", "--model", args.model, "--prompt", question]
    generate += ["--adapter-path", args.adapter_path, "--ignore-chat-template"]
    subprocess.run([*generate, "--max-tokens", "20", "--verbose", "False"], check=True)


if __name__ == "__main__":
    on_a_rank() if PEAKS in os.environ else main()
