"""We foresee the rows that mlx-lm's own trainer draws, and find each model's vocabulary."""

from types import SimpleNamespace

import mlx.core as mx
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx_lm.tuner import trainer
from mlx_lm.tuner.datasets import CacheDataset

from sharded_lm.compat.draws import foresee
from sharded_lm.compat.vocabulary import vocabulary_size
from tests.support.checkpoints import Bigram
from tests.zoo.configs import CONFIGS, UNTRAINABLE, build


class Rows(list):
    """Rows with different numbers of fields, which is what the trainer sorts them by."""

    def __init__(self, count):
        super().__init__([index] * (1 + index % 3) for index in range(count))
        self.drawn = set()

    def process(self, row):
        self.drawn.add(row[0])
        return [1, 2, 3], 0


@pytest.mark.parametrize(
    ("iters", "val_batches", "test_batches"),
    [(3, 1, 2), (5, 2, -1), (13, 1, 1), (13, -1, 100), (4, 0, 3), (12, 0, -1), (0, 1, 1)],
)
def test_the_rows_foreseen_are_those_that_stock_draws(iters, val_batches, test_batches, tmp_path):
    shared = {"batch_size": 2, "iters": iters, "val_batches": val_batches, "steps_per_eval": 4}
    args = SimpleNamespace(train=True, test=True, test_batches=test_batches, **shared)
    rows = Rows(11), Rows(41), Rows(30)
    train, valid, test = map(CacheDataset, rows)
    np.random.seed(iters)
    foreseen = foresee(args, train, valid, test)

    model = Bigram()
    settings = trainer.TrainingArgs(adapter_file=tmp_path / "weights.safetensors", **shared)
    trainer.train(model, optim.SGD(0.1), train, valid, settings)
    trainer.evaluate(model, test, 2, test_batches)
    assert [draws.rows() for draws in foreseen] == [sorted(split.drawn) for split in rows]
    assert foreseen[0].left_over == [8]


def test_a_very_long_run_is_foreseen_at_once():
    args = SimpleNamespace(train=True, test=False, batch_size=2, val_batches=1, steps_per_eval=4)
    args.iters = 10**15
    train, valid, _ = foresee(args, *map(CacheDataset, (Rows(11), Rows(41), [])))
    assert (len(train.rows()), len(valid.rows())) == (10, 40)


def test_the_vocabulary_is_not_that_of_a_longer_table_of_positions():
    assert vocabulary_size(build("gpt2", vocab_size=50, n_positions=500)) == 50


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CONFIGS if name not in UNTRAINABLE])
def test_the_vocabulary_is_as_wide_as_the_logits(name):
    model = build(name)
    assert vocabulary_size(model) == model(mx.array([[1, 2, 3]])).shape[-1]
