"""One rank of one MLX run. `compare.py` launches it."""

import argparse
import contextlib
import dataclasses
import importlib
import itertools
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from mlx.nn.layers.distributed import fully_shard
from mlx.utils import tree_flatten
from mlx_lm.tuner import trainer
from workloads import WORKLOADS, Meter, Workload

from sharded_optim import ShardedOptimizer
from sharded_optim.compat.transforms import listening_tuple
from sharded_optim.distributed.collectives import Collectives
from sharded_optim.distributed.transport import connect
from sharded_optim.testing import rehearse


class Done(Exception):
    """Leaves the trainer before its final save."""


def build(work: Workload) -> Any:
    module = importlib.import_module(f"mlx_lm.models.{work.architecture}")
    config = {
        "model_type": work.architecture,
        "num_hidden_layers": work.layers,
        "hidden_size": work.width,
        "intermediate_size": work.hidden,
        "vocab_size": work.vocab,
        "num_attention_heads": work.heads,
        "num_key_value_heads": work.kv_heads or work.heads,
        "head_dim": work.head_width,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": True,
    }
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(config))
    if work.dtype != "float32":  # Drawing billions of numbers would take longer than the run.
        model.apply(lambda weight: mx.full(weight.shape, 0.01, getattr(mx, work.dtype)))
    return model


class Run:
    def __init__(self, work: Workload, steps: int, ranks_here: int) -> None:
        self.work, self.steps, self.meter = work, steps, Meter(ranks_here)
        self.model = build(work)
        self.parameters = sum(value.size for _, value in tree_flatten(self.model.parameters()))
        # `mx.compile` rebuilds this tuple as a trace starts, and last as the call returns.
        self.rebuilds: list[float] = []
        clock = listening_tuple(lambda _: self.rebuilds.append(time.perf_counter()))
        self.model._clock = clock([mx.array(0)])
        self.rebuilds.clear()
        self.trace_seconds = 0.0

    def batches(self, **_: Any) -> Iterator[tuple[mx.array, mx.array]]:
        rank = mx.distributed.init().rank()
        for step in itertools.count():
            key = mx.random.key(1000 * step + rank)
            tokens = mx.random.randint(0, self.work.vocab, (1, self.work.tokens + 1), key=key)
            yield tokens, mx.array([[0, self.work.tokens]])

    def on_train_loss_report(self, _: Any = None) -> None:
        self.meter.tick()
        if len(self.meter.times) == 1:
            self.trace_seconds = self.rebuilds[-1] - self.rebuilds[0]
            mx.reset_peak_memory()
        if len(self.meter.times) > self.steps:
            raise Done

    def under_mlx_lm(self, stage: int, grad_checkpoint: bool, **keywords: Any) -> None:
        optimizer: Any = optim.AdamW(1e-5)
        if stage:
            optimizer = ShardedOptimizer(optimizer, self.model, stage=stage, **keywords)
        else:
            mx.eval(self.model.parameters())
        args = trainer.TrainingArgs(
            iters=10**6, steps_per_report=1, steps_per_save=10**6, grad_checkpoint=grad_checkpoint
        )
        hooks: Any = {"iterate_batches": self.batches, "training_callback": self}
        trainer.train(self.model, optimizer, None, args=args, **hooks)

    def under_fully_shard(self) -> None:
        """Its gradients are shards, which mlx-lm's trainer would average, so it gets a loop."""
        model, inner, dtype = self.model, self.model.model, getattr(mx, self.work.dtype)
        model.set_dtype(mx.float32)

        def shard(module: Any) -> Any:
            sharded = fully_shard(module, compute_dtype=dtype)
            sharded.apply(mx.contiguous)
            sharded.use_sliding = False  # The model reads this from each block.
            mx.eval(sharded.parameters())
            return sharded

        inner.embed_tokens, inner.norm = shard(inner.embed_tokens), shard(inner.norm)
        inner.layers = [shard(layer) for layer in inner.layers]
        optimizer, gradient = optim.AdamW(1e-5), nn.value_and_grad(model, trainer.default_loss)
        optimizer.init(model.trainable_parameters())
        state = [model.state, optimizer.state]
        mx.eval(state)

        def step(*batch: mx.array) -> None:
            optimizer.update(model, gradient(model, *batch)[1])

        def sum_scatter(x: mx.array, group: Any) -> mx.array:
            return Collectives(connect(group, 60)).reduce_scatter(x.reshape(-1), "").reshape(1, -1)

        # The ring and MPI backends have no sum_scatter, so it borrows ours.
        native = Collectives(connect(mx.distributed.init(), 60)).backend.sum_scatter
        borrowed = mx.distributed.sum_scatter if native else sum_scatter
        compiled = mx.compile(step, inputs=state, outputs=state)
        with mock.patch.object(mx.distributed, "sum_scatter", borrowed):
            for batch in self.batches():
                compiled(*batch)
                mx.eval(state)
                mx.clear_cache()
                self.on_train_loss_report()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "method", choices=["stock", "stage1", "stage2", "stage3", "lean3", "fully_shard"]
    )
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--ranks-here", type=int, default=1)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--tokens", type=int)
    parser.add_argument("--rehearse", type=int)
    parser.add_argument("--grad-checkpoint", action="store_true")
    args = parser.parse_args()
    work = WORKLOADS[args.workload]
    work = dataclasses.replace(
        work, layers=args.layers or work.layers, tokens=args.tokens or work.tokens
    )
    if work.tokens <= 8:  # Metal's fused attention has no gradient for so few.
        mx.config.update("MLX_SDPA_VJP_FALLBACK", 1)
    with rehearse(args.rehearse) if args.rehearse else contextlib.nullcontext():
        run = Run(work, args.steps, args.ranks_here)
        with contextlib.suppress(Done):
            if args.method == "fully_shard":
                run.under_fully_shard()
            else:
                stage = 0 if args.method == "stock" else int(args.method[-1])
                run.under_mlx_lm(stage, args.grad_checkpoint, lean_state="lean" in args.method)
        peak = mx.distributed.all_gather(mx.array([float(mx.get_peak_memory())])).max().item()
        if mx.distributed.init().rank() == 0:
            run.meter.report(
                peak_bytes=peak, trace_seconds=run.trace_seconds, parameters=run.parameters
            )


if __name__ == "__main__":
    main()
