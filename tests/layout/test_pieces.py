from unittest import mock

import mlx.core as mx
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from sharded_optim.layout import pieces
from sharded_optim.layout.partition import ALIGNMENT, Partition
from sharded_optim.layout.pieces import Layout, Tensor

CAP = 100
layouts = given(
    shapes=st.lists(st.lists(st.integers(0, 12), max_size=3).map(tuple), min_size=1, max_size=6),
    ranks=st.integers(1, 9),
)
seeded = settings(derandomize=True, deadline=None, max_examples=80)


def build(shapes, ranks):
    """A layout, and tensors in which no two elements are equal. Matrices are transposed views."""
    tensors = [Tensor(str(i), shape, mx.float32) for i, shape in enumerate(shapes)]
    wholes = {
        t: (mx.arange(t.size) + 10_000.0 * i + 1).reshape(t.shape[::-1]).T
        for i, t in enumerate(tensors)
    }
    with mock.patch.object(pieces, "PIECE_ELEMENTS", CAP):
        return Layout(tensors, Partition(ranks)), wholes


@seeded
@layouts
def test_shards_put_together_give_back_every_tensor(shapes, ranks):
    plan, wholes = build(shapes, ranks)
    shards = [plan.pack(wholes, mx.float32, rank) for rank in range(ranks)]
    flats = [mx.concatenate(list(parts)) for parts in zip(*shards)]
    for flat, direct in zip(flats, plan.pack(wholes, mx.float32), strict=True):
        assert flat.tolist() == direct.tolist()
    for tensor, whole in plan.unpack(flats).items():
        np.testing.assert_array_equal(whole, wholes[tensor])


@seeded
@layouts
def test_each_element_is_held_once_and_no_piece_passes_the_cap(shapes, ranks):
    plan, wholes = build(shapes, ranks)
    held = [s for piece in plan.pieces for rank in range(ranks) for s in piece.held_by(rank)]
    for tensor in wholes:
        spans = [range(s.start, s.start + s.size) for s in held if s.tensor is tensor]
        assert [i for span in spans for i in span] == list(range(tensor.size))
    for piece in plan.pieces:
        assert piece.size < CAP + ranks * ALIGNMENT
        assert all(piece.shard_size(rank) % ALIGNMENT == 0 for rank in range(ranks))
        assert all(segment.offset % ALIGNMENT == 0 for segment in piece.segments)


@seeded
@layouts
def test_each_element_is_scaled_by_its_own_tensors_factor(shapes, ranks):
    plan, wholes = build(shapes, ranks)
    values = {tensor: mx.array(i + 2.0) for i, tensor in enumerate(wholes)}
    scaled = {tensor: whole * values[tensor] for tensor, whole in wholes.items()}
    for piece in plan.pieces:
        for rank in range(ranks):
            got = piece.scale(piece.pack(wholes, mx.float32, rank), values, rank)
            assert got.tolist() == piece.pack(scaled, mx.float32, rank).tolist()


def test_a_tensor_may_have_more_than_two_billion_elements():
    tensor = Tensor("embedding", (262144, 8960), mx.bfloat16)
    plan = Layout([tensor], Partition(2))
    flats = plan.pack({tensor: mx.zeros(tensor.shape, tensor.dtype)}, tensor.dtype)
    assert plan.unpack(flats)[tensor].shape == tensor.shape
