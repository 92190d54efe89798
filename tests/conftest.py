import os

import mlx.core as mx
import pytest

from sharded_optim.compat import compiling as compiling_module
from sharded_optim.distributed import selftest
from tests.support.kernels import precompile_header
from tests.support.sleeper import preload_in_ranks

# CUDA would multiply float32 matrices with 10 bits of mantissa. Ranks inherit this.
os.environ.setdefault("MLX_ENABLE_TF32", "0")


def pytest_sessionstart():
    precompile_header()


@pytest.fixture(autouse=True, scope="session")
def sleeping_ranks(tmp_path_factory):
    preload_in_ranks(tmp_path_factory.mktemp("sleeper"))


@pytest.fixture(autouse=True, scope="session")
def real_self_test_lengths():
    """Shortens the self-test here, where all ranks are fake: its long message is for sockets."""
    real, selftest._LENGTHS = selftest._LENGTHS, (5, 5, 103, 5)
    return real


@pytest.fixture(autouse=True)
def unpatched_blocks():
    """mlx-lm's `grad_checkpoint` patches a block's class for good."""
    from mlx_lm.models.llama import TransformerBlock

    call = TransformerBlock.__call__
    yield
    TransformerBlock.__call__ = call


@pytest.fixture(autouse=True)
def compiling():
    """`offload="all"` turns `mx.compile` off until `unshard()`."""
    compiling_module._in_force.clear()
    mx.enable_compile()


@pytest.fixture(autouse=True)
def sparing_on_tiny_rows(monkeypatch):
    """On a GPU, rows as short as the tests' would keep mlx-lm's shapes, and spare nothing."""
    from sharded_lm.rows.sizes import _PRICE_OF_A_SHAPE

    monkeypatch.setitem(_PRICE_OF_A_SHAPE, mx.gpu, 0)


@pytest.fixture
def short_rows():
    """For a test that needs 8 tokens or fewer, which Metal's fused attention cannot train on.

    It holds for the test's own thread, and so not under `run_ranks`.
    """
    with mx.config.scoped_update(MLX_SDPA_VJP_FALLBACK=1):
        yield
