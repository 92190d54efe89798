"""Memory, step time, tracing time and bytes sent, for several methods side by side.

Each timed run is its own launch, in rotating order, because a later run in one process can read
a fifth faster. The table gives medians.
"""

import argparse
import contextlib
import json
import shlex
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from hosts import Host, launch, slow_link
from workloads import MARK, WORKLOADS

HERE = Path(__file__).resolve().parent
MLX_METHODS = ["stock", "stage1", "stage2", "stage3", "fully_shard"]
TORCH_METHODS = ["ddp", "fsdp2"]
DEADLINE = 3600


def measure(args: argparse.Namespace, hosts: list[Host], method: str) -> dict[str, Any]:
    """`method` may end in `@layers`."""
    name, _, layers = method.partition("@")
    torch = name in TORCH_METHODS
    script = HERE / ("torch_rank.py" if torch else "mlx_rank.py")
    command = [args.torch_python if torch else sys.executable, str(script), name, args.workload]
    command += ["--steps", str(args.steps)]
    command += ["--ranks-here", str(1 if args.link or args.launcher else len(hosts))]
    command += ["--layers", layers] if layers else []
    command += ["--tokens", str(args.tokens)] if args.tokens else []
    command += ["--rehearse", str(args.ranks)] if args.rehearse else []
    command += ["--grad-checkpoint"] if args.grad_checkpoint else []
    if args.launcher:
        launcher = [*shlex.split(args.launcher), "--", *command]
        done = subprocess.run(launcher, capture_output=True, text=True, timeout=DEADLINE)
        output = done.stdout + done.stderr
    else:
        output = launch(hosts, command, DEADLINE)
    if MARK not in output:
        raise SystemExit(f"{method} gave no result:\n{output[-3000:]}")
    result: dict[str, Any] = json.loads(output.partition(MARK)[2].splitlines()[0])
    return result | ({"bytes_sent": None, "step_seconds": None} if args.rehearse else {})


def table(medians: dict[str, dict[str, Any]]) -> str:
    def cell(method: str, key: str, scale: float) -> str:
        value = medians[method][key]
        base = medians.get("ddp" if method in TORCH_METHODS else "stock", {}).get(key)
        ratio = f" ({value / base:.2f}x)" if value and base else ""
        return "" if value is None else f"{value / scale:.3g}{ratio}"

    lines = ["| Method | Peak, GB | Per parameter, B | Step, s | Tracing, s | Sent, MB |"]
    lines.append("|---" * 6 + "|")
    for method, row in medians.items():
        each = f"{row['peak_bytes'] / row['parameters']:.2f}" if row["peak_bytes"] else ""
        cells = [cell(method, "peak_bytes", 1e9), each, cell(method, "step_seconds", 1)]
        cells += [cell(method, "trace_seconds", 1), cell(method, "bytes_sent", 1e6)]
        lines.append(f"| {method} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workload", choices=WORKLOADS)
    add(
        "--methods",
        nargs="+",
        default=MLX_METHODS,
        help="also lean3, ddp, fsdp2, or e.g. stage3@96 layers",
    )
    add("--ranks", type=int, default=2)
    add("--repeats", type=int, default=5)
    add("--steps", type=int, default=14, help="steps in each launch; the later half are timed")
    add("--tokens", type=int, help="a row's length, in place of the workload's: MLX only")
    add("--grad-checkpoint", action="store_true")
    add("--torch-python", default=sys.executable, help="a Python that has PyTorch and psutil")
    add("--json", type=Path, help="write the medians here too")
    where = parser.add_mutually_exclusive_group().add_argument
    where("--rehearse", action="store_true", help="one process plays rank 0: memory only")
    where("--link", metavar="RATE", help="two network namespaces at this rate, such as 1gbit")
    where("--launcher", help="your own cluster, such as 'mlx.launch --hostfile hosts.json'")
    args = parser.parse_args()
    local = [Host()] * (1 if args.rehearse else args.ranks)
    runs: dict[str, list[dict[str, Any]]] = {method: [] for method in args.methods}
    with slow_link(args.link) if args.link else contextlib.nullcontext(local) as hosts:
        for turn in range(args.repeats):
            first = turn % len(args.methods)
            for method in args.methods[first:] + args.methods[:first]:
                runs[method].append(measure(args, hosts, method))
                print(method, runs[method][-1], file=sys.stderr)
    medians = {
        method: {k: v and statistics.median(row[k] for row in rows) for k, v in rows[0].items()}
        for method, rows in runs.items()
    }
    print(table(medians))
    if args.json:
        args.json.write_text(json.dumps(medians, indent=1) + "\n")


if __name__ == "__main__":
    main()
