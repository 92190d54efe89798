"""Fine-tunes every block of a small model on two ranks, then asks stock mlx-lm a question.

Arguments go to `sharded_lm.lora`, after those of `full.yaml`.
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
RANKS = 2
# mlx.launch exits 0 even when a rank fails, so each rank that succeeds leaves a mark here.
MARKS = "SHARDED_DEMO_MARKS"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def main() -> None:
    from sharded_lm import lora
    from sharded_lm.inputs import options

    job = ["-c", str(HERE / "full.yaml"), "--data", str(HERE / "data"), *sys.argv[1:]]
    if MARKS in os.environ:
        lora.main(job)
        Path(os.environ[MARKS], os.environ["MLX_RANK"]).touch()
        return
    with tempfile.TemporaryDirectory() as marks:
        launch = [TOOLS / "mlx.launch", "-n", str(RANKS), "--starting-port", str(free_port())]
        launch += ["--env", f"{MARKS}={marks}", "--", sys.executable, __file__, *sys.argv[1:]]
        subprocess.run(launch, input=b"", check=True)
        failed = [str(rank) for rank in range(RANKS) if not Path(marks, str(rank)).exists()]
    if failed:
        sys.exit(f"The demo failed on rank {' and '.join(failed)}.")

    args = options.parse(job)
    row = json.loads((HERE / "data" / "test.jsonl").read_text().splitlines()[0])
    question = row["text"].partition("A:")[0] + "A:"
    print(f"\nStock mlx_lm.generate, with the fine-tuned weights:\n{question}", flush=True)
    generate = [TOOLS / "mlx_lm.generate", "--model", args.model, "--prompt", question]
    generate += ["--adapter-path", args.adapter_path, "--ignore-chat-template"]
    subprocess.run([*generate, "--max-tokens", "20", "--verbose", "False"], check=True)


if __name__ == "__main__":
    main()
