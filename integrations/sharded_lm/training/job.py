"""One run of `sharded_lm.lora`: mlx-lm's own `run` and `train_model`, with our parts in them."""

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
from sharded_lm.compat.reuse import rebound
from sharded_lm.head.loss import loss
from sharded_lm.inputs import checks, data, options
from sharded_lm.inputs.errors import InputError
from sharded_lm.inputs.trainable import check_not_merged, unfreeze
from sharded_lm.planning import auto
from sharded_lm.training import display
from sharded_lm.training.output import check_writable
from sharded_lm.training.train import run_trainer
from sharded_optim import ShardedOptimizer, shard
from sharded_optim.integration import FOR_RUNNING, Cluster, files

READING = "reading the options and data"
# These may differ from one machine to the next. What they point to is compared instead.
_LOCAL_OPTIONS = {
    *("model", "data", "config", "adapter_path", "resume_adapter_file"),
    *("report_to", "project_name", "clear_cache_threshold"),
    *(name for name, option in options.OPTIONS.items() if option.per_rank),
}
# Off by default, so whoever sets one expects an effect, and stage 0 would ignore it.
_NEED_SHARDING = [
    n for n, o in options.OPTIONS.items() if o.default in (None, False, "none") and not o.per_rank
]


class Job:
    def __init__(self, args: SimpleNamespace, cluster: Cluster) -> None:
        self.args, self.cluster = args, cluster
        self.optimizer: ShardedOptimizer | None = None
        # Until the model is loaded, an error here can still be sent to the other ranks.
        self.prepared = self.merges = False
        with cluster.together(READING):
            checks.check_train_or_test(args)
            checks.check_batch_size(args.batch_size, cluster.size)
            for name in _NEED_SHARDING if args.zero_stage == 0 else ():
                if getattr(args, name) != options.DEFAULTS[name]:
                    raise InputError(f"{name} needs zero_stage 1, 2 or 3; stage 0 is stock mlx-lm")
            checks.check_model(args.model)
            checks.check_adapters(args)
            self.records = data.read(args)
            if args.train and cluster.rank == 0:
                check_writable(Path(args.adapter_path))
        facts = {
            f"the option {name}": json.dumps(value, sort_keys=True)
            for name, value in vars(args).items()
            if name not in _LOCAL_OPTIONS
        }
        for split, digest in self.records.digest().items() if self.records else ():
            if args.test if split == "test" else args.train:
                rows = len(getattr(self.records, split))
                facts[f"the data in {split}.jsonl"] = f"{rows} rows with hash {digest[:8]}"
        cluster.agree(READING, facts | ({} if self.records else {"the option data": args.data}))
        self.keywords = options.optimizer_keywords(args) | auto.settle(args, cluster, display.say)

    def run(self) -> None:
        run_stock = rebound(
            stock.run,
            get_reporting_callbacks=self._callbacks,
            load=self._load,
            load_dataset=self._datasets,
            train_model=rebound(stock.train_model, train=self._train, save_config=lambda *_: None),
            evaluate_model=self._test,
        )
        try:
            with display.showing_progress():
                run_stock(self.args)
        except Exception as error:
            if not self.prepared:
                self.cluster.meet("loading the model", error=error)
            raise

    def _callbacks(self, *args: Any, **kwargs: Any) -> Any:
        return None if self.cluster.rank else callbacks.get_reporting_callbacks(*args, **kwargs)

    def _load(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return load(*args, **kwargs | {"lazy": self.args.zero_stage != 0})
        except (RuntimeError, ValueError, OSError) as error:
            raise InputError(f"cannot load the model {self.args.model}: {error}") from error

    def _datasets(self, args: SimpleNamespace, tokenizer: Any) -> Any:
        train, valid, test = data.datasets(args, self.records, tokenizer)
        if self.records and args.train and not valid:
            display.say("note", "there is no valid.jsonl, so training goes without validation")
        return train, valid, test

    def _prepared(self) -> None:
        self.prepared = True
        self.cluster.meet("loading the model")

    def _train(self, model: Module, optimizer: Optimizer, **keywords: Any) -> None:
        args = self.args
        unfreeze(model, args.trainable)
        self.merges = needs_merging(model)
        check_not_merged(model, args.resume_adapter_file)
        self._prepared()
        if args.zero_stage == 0:
            self._write_config()
            trainer.train(model=model, optimizer=optimizer, **keywords)
            return
        self.optimizer = ShardedOptimizer(optimizer, model, **self.keywords)
        display.summary(self.optimizer, args.grad_accumulation_steps)
        keywords |= {"model": model, "optimizer": self.optimizer, "loss": loss}
        run_trainer(keywords, args.resume, args.keep_checkpoints, self._write_config, self.merges)

    def _write_config(self) -> None:
        with self.cluster.together("writing adapter_config.json"):
            if self.cluster.rank == 0:
                config = vars(self.args) | ({"fine_tune_type": "full"} if self.merges else {})
                text = json.dumps(config, indent=4, sort_keys=True)
                files.write_text(Path(self.args.adapter_path) / "adapter_config.json", text)

    def _test(self, args: SimpleNamespace, model: Module, test_set: Any) -> None:
        if not self.prepared:
            self._prepared()
            if args.zero_stage in (3, "auto") or args.offload != "none":
                shard(model, **{name: self.keywords[name] for name in FOR_RUNNING})
        evaluate = partial(trainer.evaluate, loss=loss) if args.zero_stage else trainer.evaluate
        rebound(stock.evaluate_model, evaluate=evaluate)(args, model, test_set)
