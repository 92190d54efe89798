"""One run of `sharded_lm.lora`: mlx-lm's own `run` and `train_model`, with our parts in them."""

import contextlib
import json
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
from sharded_lm.compat.recurrence import recurrence_that_fits
from sharded_lm.compat.reuse import rebound, varied
from sharded_lm.compat.validation import ALL_BATCHES, ending_in_a_meeting, limited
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
from sharded_lm.planning.testing import shard_for_test
from sharded_lm.training import display, folder, preflight
from sharded_lm.training.batches import Weighing
from sharded_lm.training.expected import Expected
from sharded_lm.training.run import Run, Settings
from sharded_optim import ClusterError
from sharded_optim.integration import Cluster, MemoryLimit, files, wrap_as_planned

_LOADING = "loading the model"


class Job:
    """Checks and plans a run, and then lets mlx-lm drive it, calling back the methods here.

    mlx-lm loads the model and the data, sets up training, trains and tests. The job is `prepared`
    once the ranks have met with their models ready. `held` keeps the output folder's lock and the
    limit on memory until the command ends.
    """

    def __init__(
        self,
        args: SimpleNamespace,
        given: set[str],
        findings: Findings,
        cluster: Cluster,
        held: contextlib.ExitStack,
    ) -> None:
        self.args = args
        self.cluster = cluster
        self.training: Run | None = None
        self.vocabulary: int | None = None
        # Until then, an error here must be sent to the other ranks, which wait at that meeting.
        self.prepared = False
        # Whether the adapters must be merged into the saved weights for mlx-lm to load them.
        self.merges = False
        with cluster.together(preflight.READING):
            self.records = preflight.check_and_read(args, findings, cluster.size)
            if args.train and cluster.rank == 0:
                held.enter_context(folder.claimed(Path(args.adapter_path)))
        self._free = free = auto.left_to_us(given)
        preflight.agree_on_inputs(cluster, args, self.records, free)
        self.settled = auto.settle(args, free, cluster, display.say)
        self.keywords = options.optimizer_keywords(args) | self.settled.keywords
        held.enter_context(MemoryLimit(self.settled.limit))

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
                self.cluster.meet(_LOADING, error=error)
            raise

    def _callbacks(self, *args: Any, **kwargs: Any) -> Any:
        if self.cluster.rank != 0:
            return None
        return callbacks.get_reporting_callbacks(*args, **kwargs)

    def _load(self, *args: Any, **kwargs: Any) -> Any:
        try:
            loaded = load(*args, **kwargs | {"lazy": self.args.zero_stage != 0})
        except (RuntimeError, ValueError, OSError, NetworkError) as error:
            raise InputError(f"cannot load the model {self.args.model}: {error}") from error
        self.vocabulary = vocabulary_size(loaded[0])
        return loaded

    def _datasets(self, args: SimpleNamespace, tokenizer: Any) -> Any:
        splits = trial.load_splits(args, self.records, tokenizer, self.vocabulary)
        train, valid, test = splits
        if self.records and args.train and not valid:
            display.say("note", "there is no valid.jsonl, so training goes without validation")
        if args.train and args.epochs:
            args.iters = data.iters_for(args, len(train))
        draws = trial.try_rows(args, splits, partial(self.cluster.meet, _LOADING))
        for verb, text in summary(args, splits, draws):
            display.say(verb, text)
        return train, valid, test

    def _meet_prepared(self) -> None:
        self.prepared = True
        self.cluster.meet(_LOADING)

    def _set_up_and_train(self, args: SimpleNamespace, *rest: Any) -> None:
        train_model = rebound(
            stock.train_model,
            train=self._train,
            CacheDataset=_as_it_is,
            save_config=lambda *_: None,
        )
        # mlx-lm clears this too, but only in the copy below, and we save the config from `args`.
        if args.fine_tune_type == "full":
            args.lora_parameters = None
        # We load the start file ourselves, while the model still has shapes to check it by.
        train_model(varied(args, resume_adapter_file=None), *rest)

    def _train(self, model: Module, optimizer: Optimizer, **keywords: Any) -> None:
        with (
            attention_that_trains(model, self.args.max_seq_length),
            recurrence_that_fits(model, sharded=self.args.zero_stage != 0),
        ):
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
        self._meet_prepared()
        if args.zero_stage == 0:
            with self.cluster.together("preparing the output folder"):
                if self.cluster.rank == 0:
                    weights = folder.weights_path(keywords["args"].adapter_file)
                    folder.set_earlier_run_aside(weights, args.resume_adapter_file)
                    self._write_config()
            trainer.train(model=model, optimizer=optimizer, **keywords)
            return
        sharded = wrap_as_planned(optimizer, model, self.keywords, self.settled.kept)
        choice = self.settled.choice
        # `mlx_lm.lora` reads this option and does not pass it on.
        keywords["args"].clear_cache_threshold = getattr(args, "clear_cache_threshold", 0)
        settings = Settings(
            resume=args.resume,
            keep_checkpoints=args.keep_checkpoints,
            keep_best=args.keep_best,
            row_shares=args.row_shares,
            model_name=Path(args.model).name,
            merges=self.merges,
            fold=choice.fold if choice else None,
            expected=Expected(choice.peaks, choice.seconds) if choice else None,
        )
        self.training = Run(
            keywords | {"model": model, "optimizer": sharded, "loss": loss}, settings
        )
        display.summary(sharded, args.grad_accumulation_steps, self.training.passes)
        self.training(self._write_config, _refuse, args.resume_adapter_file)

    def _write_config(self) -> None:
        config = dict(vars(self.args))
        if self.merges:
            config["fine_tune_type"] = "full"
        text = json.dumps(config, indent=4, sort_keys=True)
        files.write_text(Path(self.args.adapter_path) / folder.CONFIG, text)

    def _test(self, args: SimpleNamespace, model: Module, test_set: Any) -> None:
        if not self.prepared:
            self._meet_prepared()
            if args.zero_stage in (3, "auto") or args.offload != "none":
                may_offload = args.zero_stage == "auto" and "offload" in self._free
                shard_for_test(model, self.keywords, may_offload, self.settled.insists, display.say)
        evaluate = self._evaluate if args.zero_stage else trainer.evaluate
        evaluate_model = rebound(stock.evaluate_model, evaluate=evaluate, CacheDataset=_as_it_is)
        evaluate_model(args, model, test_set)

    def _evaluate(self, **keywords: Any) -> float:
        cluster = self.cluster
        rows = None
        if self.args.row_shares:
            rows = checks.rows_by_rank(self.args.batch_size, cluster.size, self.args.row_shares)
        weighing = Weighing(loss, trainer.iterate_batches, cluster.rank, rows)
        batches = ending_in_a_meeting(
            limited(weighing.evaluation, keywords["num_batches"]), cluster
        )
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
