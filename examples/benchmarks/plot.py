"""Draw peak memory from `compare.py --json` files: plot.py out.png 'Title=file.json' ..."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

NAMES = {"stock": "stock mlx-lm", "fully_shard": "MLX fully_shard"}


def main() -> None:
    out, *panels = sys.argv[1:]
    figure, axes = plt.subplots(1, len(panels), figsize=(5 * len(panels), 2.5), squeeze=False)
    for axis, panel in zip(axes[0], panels):
        title, _, path = panel.rpartition("=")
        rows = json.loads(Path(path).read_text())
        peaks = {name: row["peak_bytes"] / 1e9 for name, row in rows.items() if row["peak_bytes"]}
        labels = [NAMES.get(name, name.replace("stage", "stage ")) for name in peaks]
        colours = ["#999999" if name in NAMES else "#2a6fdb" for name in peaks]
        axis.bar_label(
            axis.barh(labels, list(peaks.values()), color=colours), fmt="%.2f", padding=3
        )
        axis.invert_yaxis()
        axis.margins(x=0.15)
        axis.set_title(title, fontsize=10)
        axis.set_xlabel("Peak memory per rank, GB")
        axis.spines[["top", "right"]].set_visible(False)
    figure.tight_layout()
    figure.savefig(out, dpi=110)


if __name__ == "__main__":
    main()
