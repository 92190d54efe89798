"""One run of `sharded_lm.lora`: check, plan, load, train and test."""

import contextlib
import copy
import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn import Module
from mlx.utils import tree_flatten
from mlx_lm import lora as stock
from mlx_lm.tuner import callbacks, trainer
from mlx_lm.tuner.datasets import CacheDataset
from mlx_lm.utils import load, load_model

from sharded_lm.compat.adapters import needs_merging
from sharded_lm.compat.attention import attention_that_trains
from sharded_lm.compat.hub import NetworkError, folder_of
from sharded_lm.compat.known import NOT_CAUSAL
from sharded_lm.compat.recurrence import recurrence_that_fits
from sharded_lm.compat.trainer import set_up
from sharded_lm.compat.vocabulary import vocabulary_size
from sharded_lm.head.loss import loss
from sharded_lm.inputs import data, options
from sharded_lm.inputs.errors import InputError
from sharded_lm.inputs.findings import Findings
from sharded_lm.inputs.notes import notes
from sharded_lm.inputs.origin import check_not_fused
from sharded_lm.inputs.trainable import unfreeze
from sharded_lm.inputs.weights import load_adapters, load_start, start_file, weights_file
from sharded_lm.objectives.choose import objective_of
from sharded_lm.planning import auto
from sharded_lm.rows import order, stops, trial
from sharded_lm.rows.split import load_splits
from sharded_lm.rows.summary import summary
from sharded_lm.training import display, folder, outcome, plot, preflight
from sharded_lm.training.reference import digest_of_config
from sharded_lm.training.run import Run, Settings
from sharded_lm.training.testing import Test, options_of_the_start
from sharded_optim import ClusterError
from sharded_optim.integration import (
    Cluster,
    MemoryLimit,
    drawing_from,
    files,
    random_key,
    using_lazy_weights,
    wrap_as_planned,
)

_LOADING = "loading the model"


class Job:
    """For all ranks. `held` keeps the output folder's lock and the limit on memory to the end."""

    def __init__(
        self,
        args: SimpleNamespace,
        given: set[str],
        findings: Findings,
        cluster: Cluster,
        held: contextlib.ExitStack,
    ) -> None:
        self.args, self.cluster = args, cluster
        with cluster.together(preflight.READING):
            self.records = preflight.check_and_read(args, given, findings, cluster.size)
            if args.train and cluster.rank == 0:
                held.enter_context(folder.claimed(Path(args.adapter_path)))
        self._free = free = auto.left_to_us(given)
        preflight.agree_on_inputs(cluster, args, self.records, free)
        self.settled = auto.settle(args, free, cluster, display.say, plot.import_library)
        self.keywords = options.optimizer_keywords(args) | self.settled.keywords
        held.enter_context(MemoryLimit(self.settled.limit))

    def run(self) -> None:
        args = self.args
        np.random.seed(args.seed)
        with display.showing_progress():
            try:
                keywords = self._prepare()
            except Exception as error:
                # After a ClusterError the other ranks know already, and come to no more meetings.
                if not isinstance(error, ClusterError):
                    self.cluster.meet(_LOADING, error=error)
                raise
            self.cluster.meet(_LOADING)
            sharded = args.zero_stage != 0
            with attention_that_trains(self.model, args.max_seq_length, sharded):
                test = self._test_of_the_base() if args.test and sharded else None
                run = None
                if args.train:
                    with recurrence_that_fits(self.model, sharded):
                        if sharded:
                            run = self._train(keywords)
                        else:
                            self._train_as_stock(keywords)
                if test:
                    test.finish(self.model, run)
                elif args.test:
                    stock.evaluate_model(args, self.model, self.splits[2].dataset)
            if run and self.cluster.rank == 0:
                for verb, text in outcome.lines(run.output.folder, args.model):
                    display.say(verb, text)

    def _test_of_the_base(self) -> Test:
        """Before the tuned model is read, so that the two are never in memory together."""
        args = self.args
        may_offload = args.zero_stage == "auto" and "offload" in self._free
        test = Test(
            args, self.cluster, self.splits[2], self.keywords, may_offload, self.settled.insists
        )
        if args.train or args.adapter_path:
            test.score_base(self._load_start)
        return test

    def _load_start(self) -> Module:
        """The weights that the run starts from, lazily. It leaves the random key as it was."""
        with drawing_from(copy.copy(random_key())):
            model = self._load_again()
            if args := options_of_the_start(self.args):
                set_up(model, args, quiet=True)
                unfreeze(model, args.trainable)
                load_start(model, args.resume_adapter_file)
        return model

    def _prepare(self) -> dict[str, Any]:
        """Load the model and the data. For training, returns the trainer's keywords."""
        args, callback = self.args, None
        if self.cluster.rank == 0:
            callback = callbacks.get_reporting_callbacks(
                args.report_to,
                project_name=args.project_name,
                log_dir=args.adapter_path,
                config=vars(args),  # type: ignore[arg-type]
            )
        self.model, tokenizer = self._load()
        if args.zero_stage and (kind := getattr(self.model, "model_type", None)) in NOT_CAUSAL:
            raise InputError(
                f"mlx-lm's {kind} lets each token see later ones, so it would learn to read its "
                "answers; choose another model, or zero_stage: 0 for mlx-lm's own result"
            )
        self.splits = load_splits(args, self.records, tokenizer, vocabulary_size(self.model))
        train, valid, _ = self.splits
        if self.records and args.train and not valid:
            display.say("note", "there is no valid.jsonl, so training goes without validation")
        if args.train and args.epochs:
            args.iters = data.iters_for(args, len(train))
        drawn = self._try_rows() if args.zero_stage else {}
        if not args.train:
            if args.adapter_path:
                load_adapters(self.model, args.adapter_path)
                check_not_fused(folder_of(args.model), weights_file(args.adapter_path))
            return {}

        if args.fine_tune_type == "full":
            args.lora_parameters = None  # As mlx-lm writes its config.
        keywords = set_up(self.model, args)
        unfreeze(self.model, args.trainable)
        if args.resume_adapter_file is not None:
            load_start(self.model, args.resume_adapter_file)
            check_not_fused(folder_of(args.model), start_file(args.resume_adapter_file))
            display.say("load", f"starting from {args.resume_adapter_file}")
        rows = (train[index] for index in drawn.get(train, ()))
        stops.check_learnable(self.model, self._load_again, tokenizer, rows)
        for note in notes(args, self.model):
            display.say("note", note)
        # Whether the adapters must be merged into the saved weights for mlx-lm to load them.
        self.merges = needs_merging(self.model)
        adapter_file = Path(args.adapter_path, "adapters.safetensors")
        return keywords | {
            "args": replace(keywords["args"], adapter_file=adapter_file),
            "train_dataset": CacheDataset(train.dataset),
            "val_dataset": CacheDataset(valid.dataset),
            "training_callback": callback,
        }

    def _load(self) -> tuple[Module, Any]:
        args = self.args
        trust = {"trust_remote_code": args.trust_remote_code}
        try:
            with using_lazy_weights():
                model, tokenizer, *_ = load(args.model, trust, lazy=args.zero_stage != 0, **trust)
        except (RuntimeError, ValueError, OSError, NetworkError) as error:
            raise InputError(f"cannot load the model {args.model}: {error}") from error
        return model, tokenizer

    def _load_again(self) -> Module:
        """Lazily, to read a weight that the trained copy must leave unread."""
        path, trust = folder_of(self.args.model), self.args.trust_remote_code
        with using_lazy_weights():
            model: Module = load_model(path, lazy=True, trust_remote_code=trust)[0]
        return model

    def _try_rows(self) -> trial.Drawn:
        args, (train, valid, test) = self.args, self.splits
        count = self._most_rows() or args.iters * args.batch_size
        drawn = {
            train: order.Order(args.seed, len(train)).drawn(count),
            valid: order.sample(len(valid), args.val_batches, args.batch_size),
            test: order.sample(len(test), args.test_batches, args.batch_size) if args.test else [],
        }
        trial.try_rows(drawn, partial(self.cluster.meet, _LOADING))
        for verb, text in summary(args, drawn):
            display.say(verb, text)
        return drawn

    def _most_rows(self) -> int | None:
        if not self.args.epochs:
            return None
        return data.rows_in_epochs(self.args.epochs, len(self.splits[0]))

    def _train_as_stock(self, keywords: dict[str, Any]) -> None:
        with self.cluster.together("preparing the output folder"):
            if self.cluster.rank == 0:
                weights = folder.weights_path(keywords["args"].adapter_file)
                folder.set_earlier_run_aside(weights, self.args.resume_adapter_file)
                self._write_config()
        trainer.train(**keywords)

    def _train(self, keywords: dict[str, Any]) -> Run:
        args, choice = self.args, self.settled.choice
        if args.zero_stage == "auto" and self.keywords["stage"] == 1 and _has_float16(self.model):
            # The plan has not seen a start file, and may have had only the model's config.
            display.say("plan", "taking stage 2, since stage 1 cannot scale a float16 loss")
            self.keywords["stage"] = 2
        optimizer = wrap_as_planned(
            keywords["optimizer"],
            self.model,
            self.keywords,
            self.settled.kept,
            user_set_tiles=bool(args.tile_tokens),
        )
        # `mlx_lm.lora` reads this option and does not pass it on.
        keywords["args"].clear_cache_threshold = args.clear_cache_threshold
        settings = Settings(
            resume=args.resume,
            keep_checkpoints=args.keep_checkpoints,
            keep_best=args.keep_best,
            row_shares=args.row_shares,
            most_rows=self._most_rows(),
            model_name=Path(args.model).name,
            merges=self.merges,
            choice=choice,
            offload_dir=args.offload_dir,
            validates_result=True,
            config_sha256=digest_of_config(folder_of(args.model)),
        )
        keywords |= {"optimizer": optimizer, "loss": loss}
        keywords["iterate_batches"] = trainer.iterate_batches
        run = Run(keywords, (self.splits[0], self.splits[1]), settings, objective_of(args))
        display.summary(optimizer, args.grad_accumulation_steps, run.passes)
        run(self._write_config, _refuse, args.resume_adapter_file)
        return run

    def _write_config(self) -> None:
        config = dict(vars(self.args))
        if self.merges:
            config["fine_tune_type"] = "full"
        text = json.dumps(config, indent=4, sort_keys=True)
        files.write_text(Path(self.args.adapter_path) / folder.CONFIG, text)


def _has_float16(model: Module) -> bool:
    weights: Any = tree_flatten(model.parameters())
    return any(weight.dtype == mx.float16 for _, weight in weights)


def _refuse(problem: str) -> None:
    raise InputError(problem)
