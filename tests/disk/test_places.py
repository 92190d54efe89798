"""A lazy weight is found in its files only if reading those bytes gives its value."""

import mlx.core as mx
import pytest

from sharded_optim.disk import direct
from sharded_optim.disk.places import Copies, Loads


def in_place(a, b):
    a += 1
    return a


# How a loader makes a weight of two square tensors, and whether it then lies in the file.
MADE = {
    "as it is": (lambda a, b: a, True),
    "stacked": (lambda a, b: mx.stack([b, a]), True),
    "joined and viewed": (lambda a, b: mx.concatenate([a, b]).view(mx.uint8).reshape(8, -1), True),
    "stacked inside": (lambda a, b: mx.stack([a, b], axis=1), False),
    "joined sideways": (lambda a, b: mx.concatenate([a, b], axis=1), False),
    "transposed": (lambda a, b: mx.contiguous(a.T), False),
    "reversed": (lambda a, b: a[::-1], False),
    "cast": (lambda a, b: a.astype(mx.float16), False),
    "changed in place": (in_place, False),
}


@pytest.mark.parametrize("name", MADE)
def test_what_is_read_equals_the_weight(name, tmp_path, monkeypatch):
    monkeypatch.setattr(direct, "_CHUNK_BYTES", 10)
    make, is_in_file = MADE[name]
    path, values = tmp_path / "w.safetensors", mx.arange(32).astype(mx.bfloat16).reshape(2, 4, 4)
    mx.save_safetensors(path, {"a": values[0], "b": values[1]})
    loads, loaded = Loads(), mx.load(path)
    loads.note(path, loaded)
    weight = make(loaded["a"], loaded["b"])
    (place,) = loads.find([weight])
    assert (place is not None) == is_in_file
    if place is None:
        copies = Copies()
        copies.add(mx.ones((3, 3)))
        place = copies.add(weight)
    reader = direct.Reader()
    assert mx.array_equal(reader.whole(place), weight)
    assert mx.array_equal(reader.rows(place, [1], packed=True), weight[1:2])
    spread = mx.zeros_like(weight)
    spread[1] = weight[1]
    assert mx.array_equal(reader.rows(place, [1], packed=False), spread)
    reader.close()
