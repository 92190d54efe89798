"""A graph read and played on paper takes the memory that MLX then takes."""

import mlx.core as mx
import pytest

from sharded_optim.compat import graph
from sharded_optim.simulate import lifetimes

MB = 2**20


def test_graph_has_shapes_names_and_siblings_and_evaluates_nothing():
    x = mx.zeros((2**20, 2**20), mx.bfloat16)
    left, right = mx.split(mx.contiguous(x.T), 2)
    fused = mx.compile(lambda a, b: mx.exp(a) * b)(right, left)
    (value,) = graph.Graph([fused], [x]).outputs
    assert (value.shape, value.itemsize) == ((2**19, 2**20), 2)
    order = lifetimes.evaluation_order([value])
    assert [op.name[:8] for op in order] == ["Transpos", "Contiguo", "Split", "Compiled"]
    assert order[3].inputs == order[2].outputs[::-1]


def test_an_unknown_layout_is_refused(monkeypatch):
    monkeypatch.setattr(graph, "_address", lambda _: 8)
    with pytest.raises(ValueError, match="cannot read the graphs of this MLX release"):
        graph._offsets.__wrapped__()


# From a 4 MB input that stays alive: the function, and the megabytes that it allocates.
CASES = {
    "views": (lambda x: x.reshape(4, -1)[1:3].T, 0),
    "in place": (lambda x: mx.exp(mx.sin(mx.cos(x))), 4),
    "a narrower cast": (lambda x: mx.cos(x).astype(mx.float16), 6),
    "a reshape that copies": (lambda x: x.T.reshape(-1), 4),
    "contiguous already": (mx.contiguous, 0),
    "a contiguous slice": (lambda x: mx.contiguous(x[:256]), 1),
    "used twice": (lambda x: mx.concatenate([y := mx.cos(x), mx.sin(y)]), 16),
    "a strided operand": (lambda x: x[:, :512] @ x[:512, :8], 2),
}


@pytest.mark.parametrize("name", CASES)
def test_played_peak_is_the_measured_peak(name):
    function, megabytes = CASES[name]
    with mx.stream(mx.cpu):
        x = mx.random.normal((1024, 1024))
        mx.eval(x)
        mx.synchronize()
        out = function(x)
    # `x` is still ours, so it cannot be written over.
    found = graph.Graph([out, x], [x])
    played = lifetimes.Lifetimes(found.outputs, [found.value(x)], lifetimes.CPU)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(out)
    assert round(max(played.growth(played.buffers)) / MB) == megabytes
    assert round(max(0, mx.get_peak_memory() - before) / MB) == megabytes


# Metal ends a task at 50 Mi elements, not bytes, which is two of these products.
@pytest.mark.parametrize(("queue", "most"), [(lifetimes.CPU, 56), (lifetimes.METAL, 23)])
def test_the_queue_bounds_what_is_allocated_ahead(queue, most):
    x = out = mx.zeros((4096, 4096))
    for _ in range(200):
        out = out @ x
    found = graph.Graph([out], [x])
    played = lifetimes.Lifetimes(found.outputs, [found.value(x)], queue)
    assert max(played.growth(played.buffers)) / x.nbytes == pytest.approx(most, abs=1)
