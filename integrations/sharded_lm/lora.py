"""The command `sharded_lm.lora`: `mlx_lm.lora` with a sharded optimizer."""

import json
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.optimizers.optimizers import SGD, Optimizer
from mlx_lm import lora as stock
from mlx_lm.tuner import callbacks, trainer
from mlx_lm.utils import load

from sharded_lm import data, display, options, plan_auto, training
from sharded_lm.errors import InputError
from sharded_lm.output import check_writable
from sharded_lm.reuse import rebound
from sharded_optim import ClusterError, ShardedOptimizer
from sharded_optim.cluster import Cluster
from sharded_optim.tensorfile import write_text
from sharded_optim.units import survey
from sharded_optim.watchdog import die_soon

_READING = "reading the options and data"
# These may differ from one machine to the next. What they point to is compared instead.
_LOCAL_OPTIONS = {
    *("model", "data", "config", "adapter_path", "resume_adapter_file"),
    *("memory_budget", "timeout", "report_to", "project_name", "clear_cache_threshold"),
}
_NEED_SHARDING = ("resume", "max_grad_norm", "compute_dtype", "reduce_dtype", "units")


class _Job:
    """mlx-lm's own `run` and `train_model`, with our loading, data and `train`."""

    def __init__(self, args: SimpleNamespace, cluster: Cluster) -> None:
        self.args, self.cluster = args, cluster
        self.optimizer: ShardedOptimizer | None = None
        # Until then, the next thing that the other ranks do is to meet.
        self.prepared = False
        with cluster.together(_READING):
            options.check_train_or_test(args)
            options.check_batch_size(args.batch_size, cluster.size)
            for name in _NEED_SHARDING if args.zero_stage == 0 else ():
                if getattr(args, name):
                    raise InputError(f"{name} needs zero_stage 1, 2 or 3; stage 0 is stock mlx-lm")
            options.check_model(args.model)
            options.check_adapters(args)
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
        cluster.agree(_READING, facts | ({} if self.records else {"the option data": args.data}))
        self.keywords = options.optimizer_keywords(args) | plan_auto.settle(args, cluster)

    def run(self) -> None:
        run = rebound(
            stock.run,
            get_reporting_callbacks=self._callbacks,
            load=self._load,
            load_dataset=self._datasets,
            train_model=rebound(stock.train_model, train=self._train, save_config=lambda *_: None),
            evaluate_model=self._test,
        )
        try:
            with display.showing_progress():
                run(self.args)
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
        self._prepared()
        args = self.args
        if args.zero_stage == 0:
            self._write_config()
            trainer.train(model=model, optimizer=optimizer, **keywords)
            return
        self.optimizer = ShardedOptimizer(optimizer, model, **self.keywords)
        display.summary(self.optimizer._sharding, args.grad_accumulation_steps)
        keywords |= {"model": model, "optimizer": self.optimizer}
        training.run(keywords, args.resume, args.keep_checkpoints, self._write_config)

    def _write_config(self) -> None:
        with self.cluster.together("writing adapter_config.json"):
            if self.cluster.rank == 0:
                text = json.dumps(vars(self.args), indent=4, sort_keys=True)
                write_text(Path(self.args.adapter_path) / "adapter_config.json", text)

    def _test(self, args: SimpleNamespace, model: Module, test_set: Any) -> None:
        if not self.prepared:
            self._prepared()
            if args.zero_stage in (3, "auto"):
                # Only an optimizer shards a model, so give one the least there is to train.
                floats = (p for p in survey(model, None) if mx.issubdtype(p.dtype, mx.floating))
                least = min((p for p in floats if p.trainable), key=lambda param: param.size)
                model.freeze()
                least.container.unfreeze(keys=least.key, recurse=False)
                self.keywords["stage"] = 3
                self.optimizer = ShardedOptimizer(SGD(0.0), model, **self.keywords)
        stock.evaluate_model(args, model, test_set)


def run(argv: Sequence[str] | None = None) -> None:
    """The command, raising its errors."""
    try:
        args = options.parse(argv)
    except InputError as error:
        Cluster(None, options.DEFAULTS["timeout"]).meet(_READING, error=error)
        raise
    _Job(args, Cluster(None, args.timeout)).run()


def main(argv: Sequence[str] | None = None) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "true"
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            run(argv)
    except (ValueError, OSError, ClusterError) as error:
        if os.environ.get("SHARDED_OPTIM_TRACEBACK"):
            raise
        print(f"sharded_lm.lora: error: {' '.join(str(error).split())}", file=sys.stderr)
        if argv is None:
            die_soon()
        raise SystemExit(1) from None


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    if mx.distributed.init().rank() == 0 or "on rank" in str(message):
        print(f"warning: {message}", file=sys.stderr)


if __name__ == "__main__":
    main()
