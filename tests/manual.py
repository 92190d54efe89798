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


PAGE = ROOT / "docs" / "options.md"


def up_to_date():
    """The page's text, with its table written anew."""
    head, *body = (f"| {' | '.join(row)} |\n" for row in flags())
    table = head + "|---" * head.count(" |") + "|\n" + "".join(body)
    before, after = re.split(r"(?m)^\| Key \|.*\n(?:\|.*\n)+", PAGE.read_text())
    return before + table + after


if __name__ == "__main__":
    PAGE.write_text(up_to_date())
