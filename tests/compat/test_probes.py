"""A change in MLX is an error that names the workaround, and not a wrong result."""

import mlx.core as mx
import mlx.optimizers as optim
import pytest

from sharded_optim import ShardedOptimizer
from sharded_optim.compat import probes
from sharded_optim.compat.scheduling import paced
from tests.support.models import Net

# What each workaround would do under an MLX that had changed.
BROKEN = {
    "tracing": lambda: False,
    "from_compile": lambda arrays: False,
    "identity": lambda array: b"",
    "set_random_key": lambda words: mx.random.seed(words[1] + 1),
    "row": lambda matrix, index: matrix[index] + 0,
    "paced": lambda array, nodes: array + 0,
    "formula": lambda function, x: ((), True),
    "History": lambda *_: None,
    "as_subclass": lambda kind, array: kind(array),
    "frozen_keys": lambda module: module._renamed,
    "drops_out": lambda module: module._renamed,
    "schedules": lambda optimizer: {},
    "listening_tuple": lambda listener: tuple,
}


def test_every_probe_is_shown_to_fail():
    assert BROKEN.keys() == probes._PROBES.keys()


@pytest.mark.parametrize("name", BROKEN)
def test_a_change_in_mlx_is_named_when_wrapping(name, monkeypatch):
    monkeypatch.setattr(probes, name, BROKEN[name])
    model = Net()
    with pytest.raises(RuntimeError, match=f"`{name}` relies on. Upgrade sharded-optim"):
        ShardedOptimizer(optim.SGD(0.1), model)
    assert type(model) is Net


def test_the_probes_draw_no_random_number():
    before = mx.random.state[0].tolist()
    probes.check_mlx()
    assert mx.random.state[0].tolist() == before


def test_pacing_frees_what_made_an_array_before_it_is_used():
    def peak_in_arrays(pace):
        x = out = mx.random.normal((512, 512))
        mx.eval(x)
        for _ in range(30):
            out = pace(out @ x)
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(out)
        return (mx.get_peak_memory() - before) / x.nbytes

    assert peak_in_arrays(paced) < 4 < 10 < peak_in_arrays(lambda array: array)
