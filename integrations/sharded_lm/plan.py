"""The command `sharded_lm.plan`: will this run fit, and how long will it take?"""

import contextlib
import gc
import json
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace

from sharded_lm.inputs import options, values
from sharded_lm.inputs.checks import check_model, check_row_shares, check_shares, settle_train_on
from sharded_lm.inputs.errors import InputError, error_lines
from sharded_lm.planning import pace
from sharded_lm.planning.auto import left_to_us
from sharded_lm.planning.report import report
from sharded_lm.planning.text import as_text

# The seconds after which it says that it is working. The imports have taken as long again.
_PATIENCE = 1.0
_RULES: dict[str, values.Rule] = {
    "ranks": values.at_least(1),
    "memory": lambda written: list(map(values.positive_size, values.parts(written))),
    "tflops": lambda written: list(map(pace.tflops, values.parts(written))),
    "link": pace.link_rate,
    "disk": pace.disk_rate,
    "json": values.boolean,
}


def parse(argv: Sequence[str] | None) -> SimpleNamespace:
    parser = options.build_parser()
    parser.description = "Will this sharded_lm.lora run fit, and how long will it take?"
    add = parser.add_argument_group("planning").add_argument
    add("--ranks", metavar="N", help="How many machines. Default is 2, or as in --memory.")
    add(
        "--memory",
        nargs="+",
        metavar="SIZE",
        help="What MLX may use on every machine, such as 24GB, or on each: 16GB,64GB. Default is "
        "--memory-budget, or else this machine's.",
    )
    add(
        "--tflops",
        nargs="+",
        metavar="N",
        help="The speed of every machine's GPU, or of each: 4,15. Default is to measure this one.",
    )
    add("--link", metavar="SPEED", help="1Gbit, wifi, thunderbolt or 500MB/s. Default is 1Gbit.")
    add("--disk", metavar="SPEED", help="Such as 3GB/s, which is the default with --tflops.")
    add("--json", action="store_true", help="Print JSON.")
    args, given, findings = options.read(argv, parser, _RULES)
    findings.report()
    settle_train_on(args, given)
    args.free = left_to_us(given)
    args.memory, args.tflops = args.memory or [], args.tflops or []
    several = [listed for listed in (args.memory, args.tflops) if len(listed) > 1]
    listed = next(filter(None, [*several, args.shares, args.row_shares]), None)
    args.ranks_assumed = args.ranks is None and not listed
    if args.ranks is None:
        args.ranks = len(listed) if listed else 2
    for flag, noun, count in (
        ("--memory", "sizes", len(args.memory)),
        ("--tflops", "speeds", len(args.tflops)),
    ):
        if count not in (0, 1, args.ranks):
            raise InputError(
                f"{flag}: {count} {noun} for {args.ranks} ranks; give one, or one each"
            )
    check_shares(args.shares, args.ranks)
    check_row_shares(args.row_shares, args.ranks)
    if (path := Path(args.model)).name == "config.json":
        args.model = str(path.parent)
    check_model(args.model)
    return args


@contextlib.contextmanager
def _showing_work() -> Iterator[None]:
    """On standard error, so that the answer can still be piped."""
    timer = threading.Timer(_PATIENCE, print, ["planning…"], {"file": sys.stderr, "flush": True})
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def main(argv: Sequence[str] | None = None) -> None:
    if argv is None:
        gc.freeze()  # Or the collector would walk all that was imported, after every trace.
    try:
        args = parse(argv)
        with _showing_work():
            result = report(args)
    except (ValueError, OSError) as error:
        sys.exit(error_lines("sharded_lm.plan", error))
    print(json.dumps(result, indent=2) if args.json else as_text(result))


if __name__ == "__main__":
    main()
