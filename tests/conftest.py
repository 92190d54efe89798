import mlx.core as mx
import pytest

from tests.support.kernels import precompile_header


def pytest_sessionstart():
    precompile_header()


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
    mx.enable_compile()
