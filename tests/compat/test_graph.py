"""Whatever MLX does to its arrays' records, a graph is read rightly or not at all."""

import ctypes

import mlx.core as mx
import pytest

from sharded_optim.compat import graph, handles
from sharded_optim.compat.handles import MlxChanged

RECORD_WORDS = 46


@pytest.fixture(autouse=True)
def probed_anew():
    graph._find_layout.cache_clear()
    yield
    graph._find_layout.cache_clear()
    handles.handles_are_known.cache_clear()


def add_a_field(monkeypatch, word):
    """Every record reads as that of an MLX with eight more bytes before that word."""

    def read(node, size, read=ctypes.string_at):
        raw = read(node, size)
        return (raw[: 8 * word] + b"\xa5" * 8 + raw[8 * word :])[:size]

    monkeypatch.setattr(graph, "_read", read)
    graph._find_layout.cache_clear()


def what_is_read():
    x = mx.ones((4, 6), mx.bfloat16)
    left, right = mx.split(mx.exp(x), 2, axis=1)
    total = right + left
    (value,) = graph.Graph([total], [x]).outputs
    split = value.producer.inputs[0].producer
    (found,) = graph.nearest_behind([total], lambda name, _: name == "Exp")
    is_in_order = value.producer.inputs == split.outputs[::-1]
    return value.shape, value.itemsize, split.name, is_in_order, found.shape


def test_a_record_with_one_more_field_is_read_rightly_or_not_at_all(monkeypatch):
    readable = []
    for word in range(RECORD_WORDS + 1):
        add_a_field(monkeypatch, word)
        readable.append(graph.can_read_graphs())
        if readable[-1]:
            assert what_is_read() == ((4, 3), 2, "Split", True, (4, 6)), word
        else:
            with pytest.raises(MlxChanged, match="cannot read the graphs"):
                what_is_read()
    assert 0 < readable.count(False) < readable.count(True)


def test_a_record_that_is_not_there_is_no_crash(monkeypatch):
    monkeypatch.setattr(graph, "_node_of", lambda handle: 8)
    assert not graph.can_read_graphs()


@pytest.mark.parametrize("shift", [-8, 8, 4096])
def test_no_pointer_is_written_where_the_handle_has_moved(shift, monkeypatch):
    array, offset_in = mx.ones(2), handles._offset_in
    handle = handles.handle_of(array)
    handles.handles_are_known.cache_clear()
    monkeypatch.setattr(handles, "_offset_in", lambda array: offset_in(array) + shift)
    assert not graph.can_read_graphs()
    with pytest.raises(MlxChanged):
        handles.array_of(handle)
    with pytest.raises(MlxChanged):
        handles.as_subclass(mx.array, array)
    assert array.tolist() == [1, 1]
