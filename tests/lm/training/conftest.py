import pytest

from sharded_lm import lora
from sharded_optim.testing import run_ranks
from tests.support.tiny_model import DATA, write_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), num_hidden_layers=2)


@pytest.fixture
def command(model, tmp_path):
    """Runs `sharded_lm.lora` with SGD on fake ranks, and returns its folder."""

    def argv(more, out="out", data=DATA):
        places = ["--model", model, "--data", data, "--adapter-path", tmp_path / out]
        usual = "--train --num-layers -1 --optimizer sgd --learning-rate 0.05 --zero-stage 3"
        return [*map(str, places), *f"{usual} --val-batches 1 --steps-per-report 1 {more}".split()]

    def command(more, out="out", ranks=1, data=DATA):
        run_ranks(ranks, lambda _: lora.run(argv(more, out, data)))
        return tmp_path / out

    command.argv = argv
    return command
