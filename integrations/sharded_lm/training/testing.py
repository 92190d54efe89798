"""`--test`: the tuned model's loss beside the base's, on the same targets."""

import gc
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
from mlx.nn import Module

from sharded_lm.inputs.errors import InputError
from sharded_lm.objectives.choose import objective_of
from sharded_lm.objectives.dpo import AT_THE_START, Dpo
from sharded_lm.rows import order
from sharded_lm.rows.split import Rows
from sharded_lm.training import display, outcome, reference
from sharded_lm.training.batcher import Batcher, Scores, layout_without_a_plan
from sharded_lm.training.folder import CONFIG
from sharded_lm.training.run import Run
from sharded_optim import shard
from sharded_optim.integration import FOR_RUNNING, Cluster, DoesNotFit, size_text, traffic_of


class Test:
    """For all ranks. `keywords` are the optimizer's, and the last two are as for `_shard`."""

    def __init__(
        self,
        args: SimpleNamespace,
        cluster: Cluster,
        split: Rows,
        keywords: Mapping[str, Any],
        may_offload: bool,
        insists: bool,
    ) -> None:
        self._args, self._cluster, self._split = args, cluster, split
        self._keywords, self._may_offload, self._insists = keywords, may_offload, insists
        self._rows = order.sample(len(split), args.test_batches, args.batch_size)
        self._objective = objective_of(args)
        self._base: Scores | None = None

    def score_base(self, load: Callable[[], Module]) -> None:
        self._base = self._scores(self._batcher_for(load()))
        gc.collect()  # A sharded model refers to itself.
        mx.clear_cache()

    def finish(self, model: Module, run: Run | None) -> None:
        if run:
            batcher = Batcher(model, self._cluster, self._objective, run.batcher.layout)
        else:
            batcher = self._batcher_for(model)
        scores = self._scores(batcher)
        if run:
            figures = {f"test_{name}": value for name, value in scores.items()}
            run.metrics.finish(figures | {"base_test_loss": (self._base or scores)["loss"]})
        for line in outcome.test_lines(scores, self._base):
            display.say("test", line)

    def _batcher_for(self, model: Module) -> Batcher:
        args, stage = self._args, self._keywords["stage"]
        if stage in (3, "auto") or self._keywords["offload"] != "none":
            _shard(model, self._keywords, self._may_offload, self._insists)
        layout = layout_without_a_plan(model, self._cluster, args, args.row_shares)
        return Batcher(model, self._cluster, self._objective, layout)

    def _scores(self, batcher: Batcher) -> Scores:
        with batcher.sparing():
            if isinstance(self._objective, Dpo) and not self._objective.reference:
                pairs = batcher.bundles(self._split, self._rows)
                self._objective.reference = reference.computed(batcher, pairs)
                if pairs:
                    return AT_THE_START
            return batcher.scores(self._split, self._rows)


def options_of_the_start(args: SimpleNamespace) -> SimpleNamespace | None:
    """Those that make the weights to compare with, or None if they are the model's own.

    DPO's reference is its run's start, even where that run is only tested.
    """
    if args.train or args.objective != "dpo":
        return args if args.train and args.resume_adapter_file else None
    config = json.loads(Path(args.adapter_path, CONFIG).read_bytes())
    if config.get("objective") != "dpo" or not config.get("resume_adapter_file"):
        return None
    start = Path(args.resume_adapter_file or config["resume_adapter_file"])
    # A start in the run's own folder was moved away, and the tuned weights may have its name.
    if not start.exists() or start.resolve().parent == Path(args.adapter_path).resolve():
        raise InputError(
            f"the DPO run in {args.adapter_path} started from {start}, which is its reference and "
            "is no longer there; give its present place as --resume-adapter-file"
        )
    names = "fine_tune_type", "num_layers", "lora_parameters", "trainable"
    trained_as = {name: config[name] for name in names} | {"resume_adapter_file": str(start)}
    return SimpleNamespace(**vars(args) | trained_as)


def _shard(model: Module, keywords: Mapping[str, Any], may_offload: bool, insists: bool) -> None:
    """In memory if it fits. Unless it `insists` on the budget, the last set-up is tried anyway."""
    own = {name: keywords[name] for name in FOR_RUNNING}
    tries = [own]
    if may_offload and own["offload"] == "none":
        tries.append(own | {"offload": "frozen"})
    if not insists:
        tries.append(tries[-1] | {"memory_budget": None})
    for one in tries:
        try:
            shard(model, **one)
            break
        except DoesNotFit:
            if one is tries[-1]:
                raise
    if one["offload"] != own["offload"]:
        read = size_text(sum(unit.read_forward for unit in traffic_of(model)))
        display.say(
            "plan", f"the weights do not all fit, so each batch reads {read} of them from the disk"
        )
