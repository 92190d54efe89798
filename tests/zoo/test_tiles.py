"""Every architecture trains in tiles, with its accumulation folded, as it does under stock.

The whole table: `pytest tests/zoo/test_tiles.py -m "slow or not slow"`.
"""

import warnings

import mlx.core as mx
import mlx.optimizers as optim
import numpy as np
import pytest

import sharded_lm
from sharded_optim.testing import run_ranks
from tests.support.parity import assert_same_run, trainer_run
from tests.zoo.configs import NO_LORA, VOCAB_SIZE
from tests.zoo.test_architectures import TRAINABLE, tuned

# The default run's architectures, each with its own trouble.
KINDS = {
    "llama": "none",
    "mixtral": "experts sort their tokens",
    "gemma3": "masks for a sliding window",
    "gemma3n": "a block assigns a weight",
}


def rows():
    """With masked prompts. Each rank's batches are two rows, padded to 33 tokens or to 40."""
    rng = np.random.default_rng(0)
    lengths = [9, 12, 20, 25, 34, 36, 38, 40]
    return [(rng.integers(1, VOCAB_SIZE, n).tolist(), n // 3) for n in lengths]


def run(name, kind, stage, folder):
    def on_rank(_):
        args = {"batch_size": 4, "iters": 2, "grad_accumulation_steps": 2, "max_seq_length": 40}
        args |= {"data": rows(), "steps_per_eval": 9, "steps_per_save": 9}
        if stage:
            args |= {"train": sharded_lm.train, "keywords": {"tile_tokens": 24}}
        return trainer_run(tuned(name, kind), optim.SGD(0.1), stage, folder / f"{stage}", **args)

    return run_ranks(2, on_rank)


@pytest.mark.parametrize(
    "name", [n if n in KINDS else pytest.param(n, marks=pytest.mark.slow) for n in TRAINABLE]
)
def test_architecture_in_tiles_equals_stock(name, tmp_path, capsys, record_property):
    mx.disable_compile()  # Compiling would take most of the time, and a fold is never compiled.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for kind in ["all"] if name in NO_LORA else ["all", "lora"]:
            wanted = run(name, kind, 0, tmp_path / kind)
            for got, want in zip(run(name, kind, 3, tmp_path / kind), wanted):
                assert_same_run(got, want)
    told = [str(w.message) for w in caught if "Despite tile_tokens" in str(w.message)]
    told += [line for line in capsys.readouterr().out.splitlines() if "weights again" in line]
    if name in KINDS:
        assert bool(told) == (name == "gemma3n")
    if told:
        record_property("compatibility", ["Not in tiles", name, told[0].partition("because ")[2]])
