"""A weight gets a place only if reading those bytes gives its value."""

import os

import mlx.core as mx
import pytest

from sharded_optim.disk import reader as reader_module
from sharded_optim.disk.locator import Locator
from sharded_optim.disk.reader import Reader


def in_place(a, b):
    a += 1
    return a


# How a loader makes a weight of two square tensors, and whether it is then found without reading.
MADE = {
    "as it is": (lambda a, b: a, True),
    "stacked": (lambda a, b: mx.stack([b, a]), True),
    "twice": (lambda a, b: mx.concatenate([a, a]), True),
    "stacked on itself": (lambda a, b: mx.stack([mx.concatenate([b] * 3)] * 2), True),
    "joined and viewed": (lambda a, b: mx.concatenate([a, b]).view(mx.uint8).reshape(8, -1), True),
    "stacked inside": (lambda a, b: mx.stack([a, b], axis=1), False),
    "joined sideways": (lambda a, b: mx.concatenate([a, b], axis=1), False),
    "twice sideways": (lambda a, b: mx.concatenate([a, a], axis=1), False),
    "transposed": (lambda a, b: mx.contiguous(a.T), False),
    "reversed": (lambda a, b: a[::-1], False),
    "cast": (lambda a, b: a.astype(mx.float16), False),
    "changed in place": (in_place, False),
}


@pytest.fixture
def path(tmp_path):
    values = mx.arange(32).astype(mx.bfloat16).reshape(2, 4, 4)
    mx.save_safetensors(tmp_path / "w.safetensors", {"a": values[0], "b": values[1]})
    return tmp_path / "w.safetensors"


def loaded_from(path):
    locator, loaded = Locator(), mx.load(path)
    locator.note(path, loaded)
    return locator, loaded["a"], loaded["b"]


@pytest.mark.parametrize("reads_graphs", [True, False])
@pytest.mark.parametrize("name", MADE)
def test_what_is_read_equals_the_weight(name, reads_graphs, path, monkeypatch):
    monkeypatch.setattr(reader_module, "_CHUNK_BYTES", 10)
    monkeypatch.setenv("SHARDED_OPTIM_READ_GRAPHS", str(int(reads_graphs)))
    make, is_found = MADE[name]
    locator, *tensors = loaded_from(path)
    weight = make(*tensors)
    (place,) = locator.find([weight])
    assert (place is not None) == (is_found and reads_graphs)
    if place is None:
        _, place = locator.place([mx.ones((3, 3)), weight], path.parent)
        assert (place.parts[0].file.path == str(path)) == (name == "as it is")
        assert list(path.parent.iterdir()) == [path]
    reader, last = Reader(), weight.shape[0] - 1
    assert mx.array_equal(reader.whole(place), weight)
    assert mx.array_equal(reader.rows(place, [last], packed=True), weight[last:])
    spread = mx.zeros_like(weight)
    spread[1] = weight[1]
    assert mx.array_equal(reader.rows(place, [1], packed=False), spread)
    reader.close()


@pytest.mark.parametrize("was_read", [True, False])
def test_a_touched_file_is_trusted_only_if_its_bytes_are_known(was_read, path):
    locator, weight, _ = loaded_from(path)
    (place,) = locator.place([weight]) if was_read else locator.find([weight])
    os.utime(path, (1, 1))
    assert place.parts[0].file.has_changed() != was_read
