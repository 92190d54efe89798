"""Every architecture trains to the textbook's weights in the tiles that a run chooses by itself.

The whole table: `pytest tests/zoo/test_tiles.py -m "slow or not slow"`.
"""

import warnings

import mlx.core as mx
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx_lm.tuner import trainer

import sharded_lm
from sharded_lm.compat.known import NOT_CAUSAL
from sharded_lm.training import plot
from sharded_optim.integration import wrap_as_planned
from sharded_optim.testing import run_ranks
from tests.support import models, textbook
from tests.support.marks import slow
from tests.support.parity import assert_same_weights, whole_weights
from tests.zoo.configs import VOCAB_SIZE
from tests.zoo.test_architectures import TRAINABLE, tuned

# The default run's architectures, each with its own trouble.
KINDS = {
    "llama": "none",
    "mixtral": "experts sort their tokens",
    "gemma3": "masks for a sliding window",
    "gemma3n": "a block assigns a weight",
}


def rows():
    """With masked prompts. The first is longer than any window, and the rest share a batch."""
    rng = np.random.default_rng(0)
    return [(rng.integers(1, VOCAB_SIZE, n).tolist(), n // 3) for n in (600, 90, 70, 25)]


def assert_equals_the_textbook(name, kind, ranks, folder):
    """On one rank the state is on disk, so that there is something to gain by folding."""

    # These divide their logits by 16, and smaller steps would sink into the weights' rounding.
    rate = 16.0 if name.startswith("cohere") else 1.0

    def run(group):
        model = tuned(name, kind)
        keywords = {"tile_tokens": 64, "offload": "all" if ranks == 1 else "none"}
        optimizer = wrap_as_planned(optim.SGD(rate), model, keywords, kept=())
        sizes = {"batch_size": 2, "iters": 2, "grad_accumulation_steps": 2}
        args = trainer.TrainingArgs(adapter_file=folder / "adapters.safetensors", **sizes)
        sharded_lm.train(model, optimizer, rows(), None, args, keep_checkpoints=0)
        return whole_weights(model, optimizer)

    mx.disable_compile()  # Compiling would take most of the time.
    reference = tuned(name, kind)
    start = models.weights_of(reference)
    textbook.train(reference, optim.SGD(rate), [textbook.from_offsets(rows())])
    for got in run_ranks(ranks, run):
        assert_same_weights(got, models.weights_of(reference), start)


@pytest.fixture(autouse=True)
def no_plot(monkeypatch):
    monkeypatch.setattr(plot, "draw", lambda *_: None)


@pytest.mark.parametrize(
    "name", [n if n in KINDS else slow(n) for n in TRAINABLE if n not in NOT_CAUSAL]
)
def test_architecture_in_tiles_equals_the_textbook(name, tmp_path, capsys, record_property):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_equals_the_textbook(name, "all", 1, tmp_path)
    told = [str(w.message) for w in caught if "Despite tile_tokens" in str(w.message)]
    told += [line for line in capsys.readouterr().out.splitlines() if "weights again" in line]
    if name in KINDS:
        assert bool(told) == (name == "gemma3n")
    if told:
        why = told[0].partition("because ")[2].partition(". ")[0]
        record_property("compatibility", ["Not in tiles", name, why])


@pytest.mark.filterwarnings("error")
def test_experts_under_lora_on_two_ranks_equal_the_textbook(tmp_path):
    assert_equals_the_textbook("mixtral", "lora", 2, tmp_path)
