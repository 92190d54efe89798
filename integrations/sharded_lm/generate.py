"""The command `sharded_lm.generate`: `mlx_lm.generate`, for a model that does not fit in memory."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

from sharded_lm.compat.reuse import rebound
from sharded_lm.generating.needs import stock
from sharded_lm.generating.session import Session
from sharded_lm.inputs.checks import check_model
from sharded_lm.inputs.errors import InputError, error_lines, quote
from sharded_lm.inputs.weights import check_adapter_folder
from sharded_optim.integration import sizes

_COMMAND = "sharded_lm.generate"


def _parser() -> ArgumentParser:
    parser: ArgumentParser = stock.setup_arg_parser()
    parser.prog = _COMMAND
    parser.description = "mlx_lm.generate for a model that does not fit in memory."
    parser.add_argument(
        "--memory-budget",
        metavar="SIZE",
        help="The most memory for weights, the KV cache and computing, such as 12GB. Weights "
        "that do not fit are read from the disk for each token. Default: what is free now.",
    )
    return parser


def _budget(text: str | None) -> int | None:
    if text is None:
        return None
    budget = sizes.parse_size(text)
    if not budget:
        raise InputError(f"--memory-budget: cannot use {quote(text)}; give {sizes.SIZE_EXAMPLES}")
    return budget


def _check(args: Namespace) -> None:
    if args.model is not None:
        check_model(args.model)
    if args.adapter_path is not None:
        check_adapter_folder(args.adapter_path)
    if args.max_tokens == 0:
        raise InputError("--max-tokens: 0 gives no text; give a count, or -1 for no limit")
    if args.prefill_step_size < 1:
        raise InputError("--prefill-step-size: give 1 or more")
    if args.num_draft_tokens < 0:
        raise InputError("--num-draft-tokens: give 0 or more")
    if args.chat_template_config is not None:
        try:
            settings = json.loads(args.chat_template_config)
        except ValueError:
            settings = None
        if not isinstance(settings, dict):
            raise InputError('--chat-template-config: give a JSON object, such as {"name": false}')


def _load_prompt_cache(path: str, **keywords: Any) -> Any:
    try:
        return stock.load_prompt_cache(path, **keywords)
    except Exception as error:  # Another kind of file can raise any kind.
        raise InputError(
            f"--prompt-cache-file: cannot read {path} ({error}); name a file that "
            "mlx_lm.cache_prompt wrote"
        ) from error


def _generate(args: Namespace) -> None:
    budget = _budget(args.memory_budget)
    _check(args)
    with ExitStack() as cleanup:
        session = Session(budget, cleanup)
        rebound(
            stock.main,
            setup_arg_parser=lambda: SimpleNamespace(parse_args=lambda: args),
            load_prompt_cache=_load_prompt_cache,
            load=session.load,
            generate=session.generate,
        )()


def main(argv: Sequence[str] | None = None) -> None:
    try:
        _generate(_parser().parse_args(argv))
    except (ValueError, OSError) as error:
        if os.environ.get("SHARDED_OPTIM_TRACEBACK"):
            raise
        sys.exit(error_lines(_COMMAND, error))
    except KeyboardInterrupt:
        sys.exit(f"{_COMMAND}: interrupted")


if __name__ == "__main__":
    main()
