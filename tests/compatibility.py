"""Writes docs/compatibility.md from test results: `python -m tests.compatibility [test files]`.

A test gives a row with `record_property("compatibility", [section, name, result])`. Only such
tests run, slow ones included, and nothing is written unless they all pass. With test files as
arguments, only the sections that they fill are rewritten.
"""

import re
import sys
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "compatibility.md"

HEAD = """# Compatibility

What works with `ShardedOptimizer`, and what is refused. Each row comes from a test that passed.
"Works" means the same losses and weights as the plain optimizer on the same ranks and data.

`python -m tests.compatibility` runs those tests and writes this page, so do not edit it.
It was last run on {platform} with mlx {mlx} and mlx-lm {mlx_lm}.
"""

# Title, heading of the first column, introduction.
SECTIONS = [
    ("Optimizers", "Optimizer", ""),
    (
        "Gradient treatments",
        "Treatment",
        "What a trainer does to the gradients between the backward pass and `update`.",
    ),
    ("Trainers", "Trainer", ""),
    (
        "Architectures",
        "mlx-lm architecture",
        """A tiny float32 instance of each trains with SGD at stage 3 on two fake ranks: fully,
fully with gradient checkpointing, and with LoRA. On Metal, mlx-lm itself cannot train rwkv7, whose
kernel there has no gradient.

Unless a row says otherwise, over 70% of the weights' bytes are out of memory when backward begins.
A weight that the model reads outside its own module's call stays, and in blocks as small as these
it can hold the rest. At width 256, mamba2 and nemotron_h release over 80%.""",
    ),
    (
        "Recurrent layers",
        "mlx-lm architecture",
        """mlx-lm trains the gated delta rule with a loop that keeps a state for every token.
`sharded_lm.lora` and `sharded_lm.train` compute it in chunks of 64 tokens instead, in [memory that
is small and linear in the row](benchmarks.md#recurrent-layers). They replace `gated_delta_ops` in
`mlx_lm.models.gated_delta` for the length of the run, after a trial of its values and gradients.
If the trial fails they warn and keep the loop. An mlx-lm that no longer loops is left alone.

The loop stays at `zero_stage: 0`, with a plain optimizer, under any other trainer, and in other
kinds of recurrent layer, such as Mamba's. Chunks were run on the CPU and on a stand-in for Metal.
MLX's own Metal kernel for this rule is not used in training.""",
    ),
    (
        "The plain loss",
        "mlx-lm architecture",
        """`sharded_lm.loss` gives stock's loss and gradients for every architecture above. For
these it holds all the logits, and says why.""",
    ),
    (
        "Not in tiles",
        "mlx-lm architecture",
        """With `tile_tokens`, every architecture above gives the untiled run's weights. These
are not tiled, or their micro-batches are not folded, and the run says why.""",
    ),
    (
        "Padding and prefixes",
        "mlx-lm architecture",
        """The command gives the textbook's weights for every architecture above, except that it
refuses phi3small, whose tokens see later ones in mlx-lm. It spares padding and shared starts in all
but these.""",
    ),
]


class Rows:
    """A pytest plugin that runs the tests that record properties, and keeps their rows."""

    def __init__(self):
        self.sections = defaultdict(lambda: defaultdict(set))

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if "record_property" in item.fixturenames]

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed:
            for key, row in report.user_properties:
                if key == "compatibility":
                    section, name, result = row
                    self.sections[section][name].add(result)


def table(column, rows):
    lines = [(column, "Result"), ("---", "---")]
    alike = defaultdict(list)
    for name in sorted(rows, key=str.lower):
        alike["; ".join(sorted(rows[name]))].append(name)
    for result, names in alike.items():
        named = "; ".join(names)
        folded = f"<details><summary>{len(names)} of them</summary>{named}</details>"
        lines.append((folded if len(names) > 30 else named, result))
    return "\n".join(f"| {' | '.join(c.replace('|', '&#124;') for c in line)} |" for line in lines)


def render(sections, earlier=""):
    """The page. A section with no rows is kept as it is on the `earlier` page."""
    if unknown := sections.keys() - {title for title, *_ in SECTIONS}:
        raise ValueError(f"Rows were recorded for unknown sections: {sorted(unknown)}")
    kept = dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", earlier, re.M | re.S))
    platform = "Linux CPU" if sys.platform == "linux" else sys.platform
    parts = [HEAD.format(platform=platform, mlx=version("mlx"), mlx_lm=version("mlx-lm"))]
    for title, column, introduction in SECTIONS:
        if title in sections:
            parts += [f"## {title}", introduction, table(column, sections[title])]
        elif title in kept:
            parts += [f"## {title}", kept[title]]
    return "\n\n".join(part.strip() for part in parts if part) + "\n"


def main(files, page=PAGE):
    rows = Rows()
    status = pytest.main(["-q", "-m", "", *(files or [str(ROOT / "tests")])], plugins=[rows])
    if status == 0:
        page.write_text(render(rows.sections, page.read_text() if files and page.exists() else ""))
    return int(status)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
