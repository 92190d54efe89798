"""The command `sharded_lm.plan`: will this run fit, and how much will it send?"""

import json
import sys
from collections.abc import Sequence
from types import SimpleNamespace

from sharded_lm.inputs import options
from sharded_lm.inputs.checks import check_model
from sharded_lm.inputs.errors import InputError
from sharded_lm.planning.report import as_text, report


def parse(argv: Sequence[str] | None) -> SimpleNamespace:
    parser = options.build_parser()
    parser.description = "Will this sharded_lm.lora run fit? Reads no weights."
    add = parser.add_argument_group("planning").add_argument
    add("--ranks", type=int, default=2, metavar="N", help="How many machines. Default is 2.")
    add(
        "--memory",
        type=options.parse_size,
        metavar="SIZE",
        help="What MLX may use on the smallest machine, such as 24GB. Default is "
        "--memory-budget, or else this machine's.",
    )
    add("--json", action="store_true", help="Print JSON.")
    args = options.parse(argv, parser)
    if args.ranks < 1:
        raise InputError(f"--ranks: expected a whole number, 1 or more, found {args.ranks}")
    check_model(args.model)
    return args


def main(argv: Sequence[str] | None = None) -> None:
    try:
        args = parse(argv)
        result = report(args)
    except (ValueError, OSError) as error:
        sys.exit(f"sharded_lm.plan: error: {' '.join(str(error).split())}")
    print(json.dumps(result, indent=2) if args.json else as_text(result))


if __name__ == "__main__":
    main()
