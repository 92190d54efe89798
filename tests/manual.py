"""Writes the manual's table of options from their declarations: `python -m tests.manual`."""

import re

from sharded_lm.inputs import options
from sharded_optim.plan import options as declared
from tests.support.cluster import ROOT


def flags():
    yield "Key", "Values", "Default", "Meaning"
    for name, option in options.OPTIONS.items():
        choices = option.values if isinstance(option.values, tuple) else ()
        values = ", ".join(f"`{declared.as_text(c)}`" for c in choices) or option.values.value
        default = options.DEFAULTS[name]
        default = "unset" if default is None else f"`{str(default).lower().removesuffix('.0')}`"
        yield f"`{name}`", values, default, option.meaning


def pages():
    """Each page, and its text with an up-to-date table."""
    for name, rows in [("options.md", flags())]:
        head, *body = (f"| {' | '.join(row)} |\n" for row in rows)
        table = head + "|---" * head.count(" |") + "|\n" + "".join(body)
        page = ROOT / "docs" / name
        before, after = re.split(rf"(?m)^\| {head.split()[1]} \|.*\n(?:\|.*\n)+", page.read_text())
        yield page, before + table + after


if __name__ == "__main__":
    for page, text in pages():
        page.write_text(text)
