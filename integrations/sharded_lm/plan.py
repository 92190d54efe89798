"""The command `sharded_lm.plan`: will this run fit, and how much will it send?"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

from sharded_lm.inputs import options
from sharded_lm.inputs.checks import check_model, check_shares
from sharded_lm.inputs.errors import InputError, error_lines
from sharded_lm.inputs.rules import positive_size
from sharded_lm.inputs.values import Value
from sharded_lm.planning.auto import left_to_us
from sharded_lm.planning.report import report
from sharded_lm.planning.text import as_text


def parse(argv: Sequence[str] | None) -> SimpleNamespace:
    parser = options.build_parser()
    parser.description = "Will this sharded_lm.lora run fit? Reads no weights."
    add = parser.add_argument_group("planning").add_argument
    add(
        "--ranks", type=int, metavar="N", help="How many machines. Default is 2, or as in --memory."
    )
    add(
        "--memory",
        nargs="+",
        metavar="SIZE",
        help="What MLX may use on every machine, such as 24GB, or on each: 16GB,64GB. Default is "
        "--memory-budget, or else this machine's.",
    )
    add("--json", action="store_true", help="Print JSON.")
    args, given, findings = options.read(argv, parser)
    findings.report()
    sizes = [Value(size, "--memory") for item in args.memory or () for size in item.split(",")]
    args.memory, args.free = list(map(positive_size, sizes)), left_to_us(given)
    if args.ranks is None:
        listed = (args.memory if len(sizes) > 1 else None) or args.shares or args.row_shares
        args.ranks = len(listed) if listed else 2
    if args.ranks < 1:
        raise InputError(f"--ranks: expected a whole number, 1 or more, found {args.ranks}")
    if len(sizes) not in (0, 1, args.ranks):
        raise InputError(
            f"--memory: {len(sizes)} sizes for {args.ranks} ranks; give one, or one each"
        )
    check_shares(args.shares, args.ranks)
    if (path := Path(args.model)).name == "config.json":
        args.model = str(path.parent)
    check_model(args.model)
    return args


def main(argv: Sequence[str] | None = None) -> None:
    try:
        args = parse(argv)
        result = report(args)
    except (ValueError, OSError) as error:
        sys.exit(error_lines("sharded_lm.plan", error))
    print(json.dumps(result, indent=2) if args.json else as_text(result))


if __name__ == "__main__":
    main()
