"""Lean codes are close, stable when encoded again, and exact on average."""

import mlx.core as mx
import numpy as np
import pytest

from sharded_optim.layout.encodings import Blocks8, Float24, dithers

ENCODINGS = {"master": Float24(), "first": Blocks8(signed=True), "second": Blocks8(signed=False)}


def values(name):
    """Blocks over 20 orders of magnitude, values within them over 4, and some zeros."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2048, 32)) * 10 ** rng.uniform(-4, 0, (2048, 32))
    x *= 10 ** rng.uniform(-12, 8, (2048, 1)) * (rng.random((2048, 1)) > 0.05)
    return mx.array((x * x if name == "second" else x).reshape(-1).astype(np.float32))


@pytest.mark.parametrize("dither", [0.0, 0.5, 0.9999])
@pytest.mark.parametrize("name", ENCODINGS)
def test_decoded_values_encode_to_the_same_codes(name, dither):
    encoding = ENCODINGS[name]
    codes = encoding.encode(values(name), dither)
    assert sum(code.nbytes for code in codes) == encoding.nbytes(2048 * 32, mx.float32)
    for again, code in zip(encoding.encode(encoding.decode(codes)), codes, strict=True):
        np.testing.assert_array_equal(again, code)


def test_a_master_has_16_significant_bits_and_its_top_is_the_weight():
    encoding, x = Float24(), values("master")
    codes = encoding.encode(x)
    np.testing.assert_allclose(encoding.decode(codes), x, rtol=2**-16 + 2**-23)
    assert mx.array_equal(
        encoding.for_cast(codes, mx.bfloat16), encoding.decode(codes).astype(mx.bfloat16)
    )
    exact = x.astype(mx.bfloat16).astype(mx.float32)
    assert mx.array_equal(encoding.decode(encoding.encode(exact)), exact)


@pytest.mark.parametrize("name", ENCODINGS)
def test_dithered_rounding_is_right_on_average(name):
    encoding, x = ENCODINGS[name], mx.linspace(0.01, 1.0, 64)
    rounds = [encoding.decode(encoding.encode(x, dithers(mx.array(n), 1)[0])) for n in range(500)]
    nearest = encoding.decode(encoding.encode(x))
    errors = [
        np.abs(np.mean(r, axis=0, dtype=np.float64) / np.array(x) - 1).max()
        for r in (rounds, [nearest])
    ]
    assert errors[0] < errors[1] / 5


def test_a_second_moment_never_rounds_to_zero():
    x = mx.array([1.0] + [1e-30] * 30 + [0.0])
    decoded = ENCODINGS["second"].decode(ENCODINGS["second"].encode(x, 0.0))
    assert (decoded > 0).tolist() == [True] * 31 + [False]
