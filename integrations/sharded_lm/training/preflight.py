"""Before the command loads a model: are its options and data sound, and the same on all ranks?"""

import json
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import TypeVar

from sharded_lm.inputs import checks, data, options
from sharded_lm.inputs.errors import InputError
from sharded_lm.inputs.findings import Findings
from sharded_optim.integration import Cluster

_T = TypeVar("_T")

READING = "reading the options and data"
# These may differ from one machine to the next. What they point to is compared instead.
_LOCAL_OPTIONS = {
    *("model", "data", "config", "adapter_path", "resume_adapter_file"),
    *("report_to", "project_name", "clear_cache_threshold"),
    *(name for name, option in options.OPTIONS.items() if option.per_rank),
}


def check_and_read(
    args: SimpleNamespace, given: set[str], findings: Findings, ranks: int
) -> data.Records | None:
    """The rows of the local data files, if any. Raises one error that lists every fault."""
    wrong = findings.wrong()

    def attempt(keys: str, check: Callable[[], _T]) -> _T | None:
        """Run a check that reads the options `keys`, unless one of them is wrong already."""
        if wrong.isdisjoint(keys.split()):
            try:
                return check()
            except InputError as error:
                findings.errors.append((keys, error))
        return None

    attempt("train test", partial(checks.check_train_or_test, args))
    attempt("train_on mask_prompt", partial(checks.settle_train_on, args, given))
    if args.zero_stage == 0:
        attempt("batch_size", partial(checks.check_batch_size, args.batch_size, ranks))
    attempt("row_shares", partial(checks.check_row_shares, args.row_shares, ranks))
    attempt("shares", partial(checks.check_shares, args.shares, ranks))
    attempt("iters epochs", partial(checks.check_updates, args))
    attempt("zero_stage", partial(checks.check_stage_zero, args))
    attempt("model", partial(checks.check_model, args.model))
    attempt("train adapter_path", partial(checks.check_adapters, args))
    records = attempt("data hf_dataset batch_size", partial(data.read, args))
    findings.report()
    return records


def agree_on_inputs(
    cluster: Cluster, args: SimpleNamespace, records: data.Records | None, free: list[str]
) -> None:
    """All ranks. `free` names the options that are left to the automatic choice."""
    facts = {
        f"the option {name}": json.dumps(value, sort_keys=True)
        for name, value in vars(args).items()
        if name not in _LOCAL_OPTIONS
    }
    if records:
        for split, digest in records.digest().items():
            rows = len(getattr(records, split))
            facts[f"the data in {split}.jsonl"] = f"{rows} rows with hash {digest[:8]}"
    facts["the options left to the automatic choice"] = str(free)
    if not records:
        facts["the option data"] = args.data
    cluster.agree(READING, facts)
