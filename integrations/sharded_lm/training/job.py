"""One run of `sharded_lm.lora`: mlx-lm's own `run` and `train_model`, with our parts in them."""

import contextlib
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from mlx.nn import Module
from mlx.optimizers import Optimizer
from mlx_lm import lora as stock
from mlx_lm.tuner import callbacks, trainer
from mlx_lm.utils import load

from sharded_lm.compat.adapters import needs_merging
from sharded_lm.compat.attention import attention_that_trains
from sharded_lm.compat.hub import NetworkError
from sharded_lm.compat.reuse import rebound, varied
from sharded_lm.compat.validation import ALL_BATCHES, ending_in_a_meeting
from sharded_lm.compat.vocabulary import vocabulary_size
from sharded_lm.head.loss import loss
from sharded_lm.inputs import checks, data, options, trial
from sharded_lm.inputs.errors import InputError
from sharded_lm.inputs.findings import Findings
from sharded_lm.inputs.notes import notes
from sharded_lm.inputs.summary import summary
from sharded_lm.inputs.trainable import unfreeze
from sharded_lm.inputs.weights import load_adapters, load_start
from sharded_lm.planning import auto
from sharded_lm.training import display, folder
from sharded_lm.training.batches import Weighing
from sharded_lm.training.run import Run, Settings
from sharded_optim import ClusterError, shard
from sharded_optim.integration import FOR_RUNNING, Cluster, MemoryLimit, files, wrap_as_planned

READING = "reading the options and data"
# These may differ from one machine to the next. What they point to is compared instead.
_LOCAL_OPTIONS = {
    *("model", "data", "config", "adapter_path", "resume_adapter_file"),
    *("report_to", "project_name", "clear_cache_threshold"),
    *(name for name, option in options.OPTIONS.items() if option.per_rank),
}


class Job:
    """`held` keeps the output folder's lock, and the limit on memory."""

    def __init__(
        self,
        args: SimpleNamespace,
        given: set[str],
        findings: Findings,
        cluster: Cluster,
        held: contextlib.ExitStack,
    ) -> None:
        self.args, self.cluster = args, cluster
        self.records: data.Records | None = None
        self.training: Run | None = None
        self.vocabulary: int | None = None
        # Until the model is loaded, an error here can still be sent to the other ranks.
        self.prepared = self.merges = False
        with cluster.together(READING):
            self._check(findings)
            if args.train and cluster.rank == 0:
                held.enter_context(folder.claimed(Path(args.adapter_path)))
        free = auto.left_to_us(given)
        facts = {
            f"the option {name}": json.dumps(value, sort_keys=True)
            for name, value in vars(args).items()
            if name not in _LOCAL_OPTIONS
        }
        digests: dict[str, str] = self.records.digest() if self.records else {}
        for split, digest in digests.items():
            rows = len(getattr(self.records, split))
            facts[f"the data in {split}.jsonl"] = f"{rows} rows with hash {digest[:8]}"
        facts |= {"the options left to the automatic choice": str(free)}
        cluster.agree(READING, facts | ({} if self.records else {"the option data": args.data}))
        self.settled = auto.settle(args, free, cluster, display.say)
        self.keywords = options.optimizer_keywords(args) | self.settled.keywords
        held.enter_context(MemoryLimit(self.settled.limit))

    def _check(self, findings: Findings) -> None:
        """Each check runs unless a key that it reads is wrong already, and all are reported."""
        args, ranks, wrong = self.args, self.cluster.size, findings.wrong()
        checks_by_keys: dict[str, Callable[[], object]] = {
            "train test": partial(checks.check_train_or_test, args),
            "batch_size row_shares": partial(
                checks.rows_by_rank, args.batch_size, ranks, args.row_shares
            ),
            "shares": partial(checks.check_shares, args.shares, ranks),
            "iters epochs": partial(checks.check_updates, args),
            "zero_stage": partial(checks.check_stage_zero, args),
            "model": partial(checks.check_model, args.model),
            "train adapter_path": partial(checks.check_adapters, args),
            "data hf_dataset batch_size": lambda: setattr(self, "records", data.read(args)),
        }
        for keys, check in checks_by_keys.items():
            try:
                if wrong.isdisjoint(keys.split()):
                    check()
            except InputError as error:
                findings.errors.append((keys, error))
        findings.report()

    def run(self) -> None:
        run_stock = rebound(
            stock.run,
            get_reporting_callbacks=self._callbacks,
            load=self._load,
            load_dataset=self._datasets,
            train_model=self._set_up_and_train,
            load_adapters=load_adapters,
            evaluate_model=self._test,
        )
        try:
            with display.showing_progress():
                run_stock(self.args)
        except Exception as error:
            # After a ClusterError the other ranks know already, and come to no more meetings.
            if not self.prepared and not isinstance(error, ClusterError):
                self.cluster.meet("loading the model", error=error)
            raise

    def _callbacks(self, *args: Any, **kwargs: Any) -> Any:
        return None if self.cluster.rank else callbacks.get_reporting_callbacks(*args, **kwargs)

    def _load(self, *args: Any, **kwargs: Any) -> Any:
        try:
            loaded = load(*args, **kwargs | {"lazy": self.args.zero_stage != 0})
        except (RuntimeError, ValueError, OSError, NetworkError) as error:
            raise InputError(f"cannot load the model {self.args.model}: {error}") from error
        self.vocabulary = vocabulary_size(loaded[0])
        return loaded

    def _datasets(self, args: SimpleNamespace, tokenizer: Any) -> Any:
        train, valid, test = splits = trial.load_splits(
            args, self.records, tokenizer, self.vocabulary
        )
        if self.records and args.train and not valid:
            display.say("note", "there is no valid.jsonl, so training goes without validation")
        if args.train and args.epochs:
            args.iters = data.iters_for(args, len(train))
        draws = trial.try_rows(args, splits, partial(self.cluster.meet, "loading the model"))
        for verb, text in summary(args, splits, draws):
            display.say(verb, text)
        return train, valid, test

    def _prepared(self) -> None:
        self.prepared = True
        self.cluster.meet("loading the model")

    def _set_up_and_train(self, args: SimpleNamespace, *rest: Any) -> None:
        train_model = rebound(
            stock.train_model,
            train=self._train,
            CacheDataset=_as_it_is,
            save_config=lambda *_: None,
        )
        if args.fine_tune_type == "full":  # As mlx-lm does, to the copy that it gets below.
            args.lora_parameters = None
        # We load the start file ourselves, while the model still has shapes to check it by.
        train_model(varied(args, resume_adapter_file=None), *rest)

    def _train(self, model: Module, optimizer: Optimizer, **keywords: Any) -> None:
        with attention_that_trains(model, self.args.max_seq_length):
            self._train_model(model, optimizer, keywords)

    def _train_model(self, model: Module, optimizer: Optimizer, keywords: dict[str, Any]) -> None:
        args = self.args
        unfreeze(model, args.trainable)
        self.merges = needs_merging(model)
        if args.resume_adapter_file is not None:
            load_start(model, args.resume_adapter_file)
            display.say("load", f"starting from {args.resume_adapter_file}")
        for note in notes(args, model):
            display.say("note", note)
        self._prepared()
        if args.zero_stage == 0:
            with self.cluster.together("preparing the output folder"):
                if self.cluster.rank == 0:
                    weights = folder.weights_path(keywords["args"].adapter_file)
                    folder.set_earlier_run_aside(weights, args.resume_adapter_file)
                    self._write_config()
            trainer.train(model=model, optimizer=optimizer, **keywords)
            return
        sharded = wrap_as_planned(optimizer, model, self.keywords, self.settled.kept)
        display.summary(sharded, args.grad_accumulation_steps)
        # `mlx_lm.lora` reads this option and does not pass it on.
        keywords["args"].clear_cache_threshold = getattr(args, "clear_cache_threshold", 0)
        ours = args.resume, args.keep_checkpoints, args.keep_best, args.row_shares, self.merges
        self.training = Run(
            keywords | {"model": model, "optimizer": sharded, "loss": loss}, Settings(*ours)
        )
        self.training(self._write_config, _refuse, args.resume_adapter_file)

    def _write_config(self) -> None:
        config = vars(self.args) | ({"fine_tune_type": "full"} if self.merges else {})
        text = json.dumps(config, indent=4, sort_keys=True)
        files.write_text(Path(self.args.adapter_path) / folder.CONFIG, text)

    def _test(self, args: SimpleNamespace, model: Module, test_set: Any) -> None:
        if not self.prepared:
            self._prepared()
            if args.zero_stage in (3, "auto") or args.offload != "none":
                shard(model, **{name: self.keywords[name] for name in FOR_RUNNING})
        evaluate = self._evaluate if args.zero_stage else trainer.evaluate
        rebound(stock.evaluate_model, evaluate=evaluate, CacheDataset=_as_it_is)(
            args, model, test_set
        )

    def _evaluate(self, **keywords: Any) -> float:
        args, cluster = self.args, self.cluster
        rows = args.row_shares and checks.rows_by_rank(
            args.batch_size, cluster.size, args.row_shares
        )
        weighing = Weighing(loss, trainer.iterate_batches, cluster.rank, rows)
        batches = ending_in_a_meeting(weighing.evaluation, keywords["num_batches"], cluster)
        keywords["num_batches"] = ALL_BATCHES
        value: float = trainer.evaluate(**keywords, loss=weighing.loss, iterate_batches=batches)
        if self.training:
            self.training.metrics.finish(test_loss=value)
        return value


def _as_it_is(split: trial.Split) -> trial.Split:
    """Our splits hold their tokens already, and need no other cache around them."""
    return split


def _refuse(problem: str) -> None:
    raise InputError(problem)
