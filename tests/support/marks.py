import mlx.core as mx
import pytest

ON_STANDIN = mx.metal.is_available() and mx.device_info(mx.gpu)["device_name"] == "Stand-in"
# For measuring a resident size. Metal gives a freed buffer back to the system, where the stand-in's
# would leave a hole in the heap.
FREES_AS_METAL = {"MALLOC_MMAP_THRESHOLD_": "65536"} if ON_STANDIN else {}
needs_standin = pytest.mark.skipif(not ON_STANDIN, reason="run it under scripts/standin")


def slow(*values, **keywords):
    """A case that runs only under `-m slow`."""
    return pytest.param(*values, marks=pytest.mark.slow, **keywords)
