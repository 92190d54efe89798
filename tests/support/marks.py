import mlx.core as mx
import pytest

ON_STANDIN = mx.metal.is_available() and mx.device_info(mx.gpu)["device_name"] == "Stand-in"
needs_standin = pytest.mark.skipif(not ON_STANDIN, reason="run it under scripts/standin")


def slow(*values, **keywords):
    """A case that runs only under `-m slow`."""
    return pytest.param(*values, marks=pytest.mark.slow, **keywords)
