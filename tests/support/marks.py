import pytest


def slow(*values, **keywords):
    """A case that runs only under `-m slow`."""
    return pytest.param(*values, marks=pytest.mark.slow, **keywords)
