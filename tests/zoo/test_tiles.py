"""Every architecture trains in tiles, with its accumulation folded, as it does under stock.

The whole table: `pytest tests/zoo/test_tiles.py -m "slow or not slow"`.
"""

import warnings
from functools import partial

import mlx.core as mx
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx_lm.tuner import trainer

import sharded_lm
from sharded_lm.training import plot
from sharded_optim.testing import run_ranks
from tests.support.parity import assert_same_run, trainer_run
from tests.zoo.configs import VOCAB_SIZE
from tests.zoo.test_architectures import TRAINABLE, tuned

# The default run's architectures, each with its own trouble.
KINDS = {
    "llama": "none",
    "mixtral": "experts sort their tokens",
    "gemma3": "masks for a sliding window",
    "gemma3n": "a block assigns a weight",
}


def rows(ranks):
    """With masked prompts. A rank's two batches have two rows, padded to 33 tokens and to 40."""
    rng = np.random.default_rng(0)
    lengths = [9, 25, 34, 40] if ranks == 1 else [9, 12, 20, 25, 34, 36, 38, 40]
    return [(rng.integers(1, VOCAB_SIZE, n).tolist(), n // 3) for n in lengths]


def without_validation(train, model, optimizer, rows, _, args, **keywords):
    """There some models run Metal source of their own, which the stand-in cannot."""
    train(model, optimizer, rows, None, args, **keywords)


def assert_equals_stock(name, kind, ranks, folder):
    """On one rank the state is on disk, so that there is something to gain by folding."""

    def run(stage):
        args = {"batch_size": 2 * ranks, "iters": 2, "grad_accumulation_steps": 2}
        args |= {"data": rows(ranks), "max_seq_length": 40, "steps_per_save": 9}
        args["train"] = partial(without_validation, trainer.train)
        if stage:
            keywords = {"tile_tokens": 24, "offload": "all" if ranks == 1 else "none"}
            ours = partial(without_validation, sharded_lm.train, keep_checkpoints=0)
            args |= {"train": ours, "keywords": keywords}
        return trainer_run(tuned(name, kind), optim.SGD(0.1), stage, folder / f"{stage}", **args)

    mx.disable_compile()  # Compiling would take most of the time, and a fold is never compiled.
    for got, want in run_ranks(ranks, lambda _: (run(3), run(0))):
        assert_same_run(got, want)


@pytest.fixture(autouse=True)
def no_plot(monkeypatch):
    monkeypatch.setattr(plot, "draw", lambda *_: None)


@pytest.mark.parametrize(
    "name", [n if n in KINDS else pytest.param(n, marks=pytest.mark.slow) for n in TRAINABLE]
)
def test_architecture_in_tiles_equals_stock(name, tmp_path, capsys, record_property):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_equals_stock(name, "all", 1, tmp_path)
    told = [str(w.message) for w in caught if "Despite tile_tokens" in str(w.message)]
    told += [line for line in capsys.readouterr().out.splitlines() if "weights again" in line]
    if name in KINDS:
        assert bool(told) == (name == "gemma3n")
    if told:
        record_property("compatibility", ["Not in tiles", name, told[0].partition("because ")[2]])


@pytest.mark.filterwarnings("error")
def test_experts_under_lora_on_two_ranks_equal_stock(tmp_path):
    assert_equals_stock("mixtral", "lora", 2, tmp_path)
