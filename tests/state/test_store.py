"""Everything reaches the state through the store, so an encoding changes no result."""

import mlx.core as mx
import mlx.optimizers as optim
import pytest

from sharded_optim.layout.encodings import Encoding
from sharded_optim.plan.buckets import Bucket
from sharded_optim.testing import run_ranks
from tests.support.checkpoints import Session, contents


class Scrambled(Encoding):
    """Loses nothing, and is wrong for anyone who reads the codes as values."""

    def encode(self, values, dither):
        return [mx.zeros(1), -values[::-1]]

    def decode(self, codes):
        return -codes[1][::-1]


@pytest.mark.parametrize(("stage", "kind"), [(2, optim.AdamW), (3, optim.Adafactor)])
def test_an_encoding_is_all_that_a_new_form_of_state_needs(stage, kind, tmp_path, monkeypatch):
    def run(folder):
        Session(kind(0.01), stage).train(0, 1).optimizer.save_checkpoint(folder)
        resumed = Session(kind(0.01), stage)
        resumed.optimizer.load_checkpoint(folder)
        resumed.train(2).optimizer.save_checkpoint(folder)

    run_ranks(2, lambda _: run(tmp_path / "plain"))
    monkeypatch.setattr(Bucket, "encoding", lambda *_: Scrambled())
    run_ranks(2, lambda _: run(tmp_path / "scrambled"))
    assert contents(tmp_path / "scrambled") == contents(tmp_path / "plain")
