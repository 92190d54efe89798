"""Runs that Metal's fused attention refuses still train, and no other run loses the fused path."""

import warnings

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from mlx_lm import lora as stock
from mlx_lm.tuner.trainer import default_loss

from sharded_lm import lora, plan
from sharded_lm.compat.attention import attention_that_trains
from sharded_optim import ShardedOptimizer
from tests.support import models, textbook
from tests.support.marks import needs_standin
from tests.support.parity import assert_same_weights, read_files
from tests.support.planning import peak
from tests.support.tiny_model import DATA, write_model
from tests.zoo.configs import build

pytestmark = needs_standin

SWITCH = "MLX_SDPA_VJP_FALLBACK"
LLAMA = {"head_dim": 64, "num_hidden_layers": 2}
GPT_OSS = LLAMA | {"model_type": "gpt_oss", "num_local_experts": 2, "num_experts_per_tok": 1}


@pytest.mark.parametrize(
    ("config", "length", "refusal"),
    [(GPT_OSS, 64, "attention sinks"), (LLAMA, 9, "logsumexp")],
    ids=["sinks", "short rows"],
)
def test_the_command_trains_as_the_textbook_does_with_the_switch(
    config, length, refusal, tmp_path, monkeypatch
):
    model = write_model(tmp_path / "model", **config)
    flags = f"--model {model} --data {DATA} --train --num-layers 2 --batch-size 1 --val-batches 1"
    flags += f" --optimizer sgd --learning-rate 0.1 --max-seq-length {length} --iters"

    def run_stock(iters, name):
        more = [str(iters), "--adapter-path", str(tmp_path / name)]
        monkeypatch.setattr("sys.argv", ["mlx_lm.lora", *flags.split(), *more])
        stock.main()

    lora.run([*flags.split(), "2", "--zero-stage", "3", "--adapter-path", str(tmp_path / "ours")])
    assert mx.config.get(SWITCH, 0) == 0
    with mx.config.scoped_update(**{SWITCH: 1}):
        start, want, _ = textbook.command([*flags.split(), "2"])
    assert_same_weights(read_files(tmp_path / "ours")["adapters.safetensors"][1], want, start)
    with pytest.raises(RuntimeError, match=refusal):
        run_stock(1, "refused")


def test_other_runs_keep_the_fused_path():
    with attention_that_trains(models.llama(width=128), max_seq_length=10, sharded=True):
        assert mx.config.get(SWITCH, 0) == 0


def test_the_plan_counts_the_scores_of_a_model_with_sinks(tmp_path):
    model = write_model(tmp_path, **GPT_OSS, sliding_window=4096)
    flags = f"--model {model} --ranks 1 --batch-size 1 --num-layers 2 --max-seq-length 513"

    planned = peak(plan.parse(flags.split()), 3)
    assert mx.config.get(SWITCH, 0) == 0
    with mx.config.scoped_update(**{SWITCH: 1}):
        assert planned == peak(plan.parse(flags.split()), 3)


def with_sinks():
    return models.tuned(build("gpt_oss", head_dim=64), "lora")


def warnings_of_a_step(model, tokens, stage):
    batch = mx.ones((1, tokens + 1), mx.int32), mx.array([[0, tokens]])
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        optimizer = ShardedOptimizer(optim.SGD(0.1), model, stage=stage)
        state = [model.state, optimizer.state]

        def step():
            optimizer.update(model, nn.value_and_grad(model, default_loss)(model, *batch)[1])

        mx.compile(step, state, state)()
    return [str(warning.message) for warning in seen if SWITCH in str(warning.message)]


@pytest.mark.parametrize("stage", [1, 3])
def test_a_loop_of_ones_own_is_told_the_switch_before_mlx_refuses(stage):
    (message,) = warnings_of_a_step(with_sinks(), 12, stage)
    assert "with sinks" in message
    (message,) = warnings_of_a_step(models.llama(layers=1, width=128), 8, stage)
    assert "8 tokens or fewer" in message
    assert not warnings_of_a_step(models.llama(layers=1, width=128), 9, stage)
    with mx.config.scoped_update(**{SWITCH: 1}):
        assert not warnings_of_a_step(with_sinks(), 8, stage)
