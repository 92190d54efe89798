"""A graph read and played on paper takes the memory that MLX then takes."""

import mlx.core as mx
import pytest

from sharded_optim.compat import graph
from sharded_optim.compat.scheduling import paced
from sharded_optim.simulate import lifetimes
from sharded_optim.simulate.order import evaluation_order
from tests.support import cluster
from tests.support.marks import needs_standin

MB = 2**20


def test_graph_has_shapes_names_and_siblings_and_evaluates_nothing():
    x = mx.zeros((2**20, 2**20), mx.bfloat16)
    left, right = mx.split(mx.contiguous(x.T), 2)
    fused = mx.compile(lambda a, b: mx.exp(a) * b)(right, left)
    (value,) = graph.Graph([fused], [x]).outputs
    assert (value.shape, value.itemsize) == ((2**19, 2**20), 2)
    order = evaluation_order([value])
    assert [op.name[:8] for op in order] == ["Transpos", "Contiguo", "Split", "Compiled"]
    assert order[3].inputs == order[2].outputs[::-1]


def test_an_unknown_layout_is_refused(monkeypatch):
    monkeypatch.setenv("SHARDED_OPTIM_READ_GRAPHS", "0")
    with pytest.raises(ValueError, match="cannot read the graphs of this MLX release"):
        graph.Graph([mx.ones(1)], [])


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
    played = lifetimes.Lifetimes(found.outputs, [found.value(x)])
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(out)
    assert round(max(played.growth(played.buffers)) / MB) == megabytes
    assert round(max(0, mx.get_peak_memory() - before) / MB) == megabytes


def played_peak(outputs, given):
    found = graph.Graph([*outputs, *given], given)
    played = lifetimes.Lifetimes(found.outputs, [])
    return max(played.growth(played.buffers))


def test_the_cpus_queue_bounds_what_is_allocated_ahead():
    with mx.stream(mx.cpu):
        x = out = mx.zeros((4096, 4096))
        for _ in range(200):
            out = out @ x
    # Eleven tasks of ten dispatches, and a product takes two.
    assert played_peak([out], [x]) / x.nbytes == pytest.approx(56, abs=1)


def products(x, count, pace=lambda array: array):
    out = x
    for _ in range(count):
        out = pace(out @ x)
    return [out]


def attention_gradients(*given):
    def attend(*arrays):
        q, k, v = (array.swapaxes(1, 2) for array in arrays)
        out = mx.fast.scaled_dot_product_attention(q, k, v, scale=0.1, mask="causal")
        return out.swapaxes(1, 2).reshape(-1).square().sum()

    return mx.grad(attend, (0, 1, 2))(*given)


def norm_gradients(x, weight):
    return mx.grad(lambda *a: mx.fast.rms_norm(mx.sin(a[0]), a[1], 1e-5).square().sum(), (0, 1))(
        x, weight
    )


# The function, and the shapes of its bfloat16 inputs.
ON_METAL = {
    "a queue that kernels fill": (lambda x: products(x, 600), [(512, 512)]),
    "a queue that elements fill": (lambda x: products(x, 150), [(2048, 2048)]),
    "a paced queue": (lambda x: products(x, 10, paced), [(512, 512)]),
    "attention": (attention_gradients, [(2, 1500, 8, 64), (2, 1500, 2, 64), (2, 1500, 2, 64)]),
    "a norm": (norm_gradients, [(2048, 1024), (1024,)]),
}


def played_and_measured():
    peaks = {}
    for name, (function, shapes) in ON_METAL.items():
        given = [mx.zeros(shape, mx.bfloat16) for shape in shapes]
        mx.eval(given)
        mx.synchronize()
        outputs = function(*given)
        played, before = played_peak(outputs, given), mx.get_active_memory()
        mx.reset_peak_memory()
        mx.eval(outputs)
        peaks[name] = played, mx.get_peak_memory() - before
    return peaks


@needs_standin
@pytest.mark.parametrize("architecture", ["applegpu_g15g", "applegpu_g15s"])
def test_played_peaks_are_those_of_the_standin(architecture, tmp_path):
    # Large kernels are skipped, and each command buffer takes longer than the host does to fill it.
    env = {"MLX_STANDIN_SKIP_ABOVE": "1000", "MLX_STANDIN_DELAY": "0.05"}
    env["MLX_METAL_GPU_ARCH"] = architecture
    (peaks,) = cluster.launch(1, played_and_measured, tmp_path, env=env)
    for name, (played, measured) in peaks.items():
        assert played == pytest.approx(measured, rel=0.02), name
