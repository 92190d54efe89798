"""The stand-in's fused primitives agree with MLX's CPU graphs, and it refuses what Metal does."""

import io
import json
import warnings

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

import sharded_lm
from sharded_optim import ShardedOptimizer, doctor
from sharded_optim.gather.tiles import rows
from tests.support import cluster, models
from tests.support.marks import needs_standin

pytestmark = needs_standin


def attention(q, k, v):
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=0.125, mask="causal")


def packed():
    weight = mx.random.normal((64, 64), key=mx.random.key(0), stream=mx.gpu)
    return mx.quantize(weight, stream=mx.gpu)


CASES = {
    "RMSNormVJP": (lambda x, w: mx.fast.rms_norm(x, w, 1e-5), [(2, 12, 64), (64,)]),
    "LayerNormVJP": (lambda *x: mx.fast.layer_norm(*x, 1e-5), [(2, 12, 64), (64,), (64,)]),
    "RoPE": (lambda x: nn.RoPE(32)(x.swapaxes(1, 2), offset=3), [(2, 12, 4, 64)]),
    "ScaledDotProductAttentionVJP": (attention, [(2, 4, 12, 64), (2, 2, 12, 64), (2, 2, 12, 64)]),
    "CrossEntropyVJP": (lambda x: nn.losses.cross_entropy(x, mx.arange(12) % 7), [(12, 64)]),
    "QuantizedMatmul": (lambda x: mx.quantized_matmul(x, *packed()), [(12, 64)]),
    "Quantize": (lambda x: x * mx.dequantize(*packed()), [(64, 64)]),
    "AddMM": (mx.addmm, [(12,), (2, 5, 64), (64, 12)]),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(mx.float32, 1e-5), (mx.bfloat16, 3e-2)], ids=str)
def test_a_fused_primitive_gives_the_cpus_values_and_gradients(name, dtype, tolerance):
    function, shapes = CASES[name]
    mx.random.seed(0)
    given = [mx.random.normal(shape).astype(dtype) for shape in shapes]
    weights = mx.random.normal(function(*given).shape)

    def results(arrays):
        (out,), gradients = mx.vjp(lambda *x: function(*x) * weights, arrays, [weights])
        return [out, *gradients]

    ours = results(given)
    mx.export_to_dot(dot := io.StringIO(), *ours)
    assert f'"{name}"' in dot.getvalue()
    with mx.stream(mx.cpu):
        theirs = results([x.astype(mx.float32) for x in given])
    for got, want in zip(ours, theirs):
        assert (abs(got - want).max() / abs(want).max()).item() < tolerance


REFUSED = {
    "float64": lambda: mx.ones(2, mx.float64),
    "a 64-bit scatter": lambda: mx.zeros(3, mx.int64).at[mx.array([1])].add(1),
    "linalg": lambda: mx.linalg.inv(mx.eye(2)),
    "a long buffer": lambda: mx.zeros(mx.device_info()["max_buffer_length"] // 8 + 1, mx.int64),
    "wiring it all": lambda: mx.set_wired_limit(mx.device_info()["memory_size"]),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_refuses_what_metal_does(name):
    with pytest.raises((RuntimeError, ValueError)):
        mx.eval(REFUSED[name]())


def a_product_and_a_sum():
    x = mx.array(np.zeros((1000, 1000), np.float32))
    mx.eval(x @ x, x + x)


def test_with_a_speed_a_kernel_takes_its_flops_or_its_bytes(tmp_path):
    env = {"MLX_STANDIN_TFLOPS": "1", "MLX_STANDIN_BANDWIDTH": "1e10"}
    env |= {"MLX_STANDIN_SKIP_ABOVE": "1000", "MLX_STANDIN_LOG": str(tmp_path / "log.json")}
    cluster.launch(1, a_product_and_a_sum, tmp_path, env=env)
    seconds = json.loads((tmp_path / "log.json").read_text())["busy_seconds"]
    assert seconds == pytest.approx(2e9 / 1e12 + 12e6 / 1e10, rel=0.01)


def a_large_and_a_small_product():
    x = mx.random.normal((64, 64), key=mx.random.key(0))
    exact = mx.matmul(x, x, stream=mx.cpu)
    return [abs(x[:rows] @ x - exact[:rows]).max().item() for rows in (64, 1)]


def tiles_of_a_quantized_model():
    warnings.simplefilter("error")
    model = models.tuned(models.llama(2, width=128), "qlora").train()
    optimizer = ShardedOptimizer(optim.SGD(0.1), model, tile_tokens=20)
    with pytest.MonkeyPatch.context() as patch:
        # As for a block of the user's own, so that the trial runs.
        patch.setattr(rows, "treats_rows_alone", lambda _: False)
        batch = mx.ones((3, 65), mx.int32), mx.array([[0, 65]] * 3)
        optimizer.update(model, nn.value_and_grad(model, sharded_lm.loss)(model, *batch)[1])
    return optimizer.step.item()


def the_doctor():
    doctor.main([])


def test_as_an_m5_large_products_are_rounded_and_tiles_and_the_doctor_work(tmp_path):
    m5 = {"MLX_METAL_GPU_ARCH": "applegpu_g17g", "MLX_ENABLE_TF32": "1"}
    ((large, small),) = cluster.launch(1, a_large_and_a_small_product, tmp_path, env=m5)
    assert large > 1e-3 > 10 * small
    assert cluster.launch(1, tiles_of_a_quantized_model, tmp_path, env=m5) == [1]
    cluster.launch(1, the_doctor, tmp_path, env=m5)
