"""A damaged or foreign checkpoint is named and refused, before any state changes."""

import hashlib
import json
import shutil

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from mlx.utils import tree_flatten

from sharded_optim import CheckpointError
from sharded_optim.checkpoint import checkpoints
from sharded_optim.testing import run_ranks
from tests.support import models
from tests.support.checkpoints import Session, on_every_rank, tensor_file

MANIFEST = "checkpoint.json"


def model(width=4, frozen_value=1.0, dtype=mx.float32):
    mx.random.seed(0)
    net = nn.Sequential(nn.Linear(5, 2), nn.Linear(2, width), nn.Linear(width, 3))
    net.layers[0].weight = mx.full((2, 5), frozen_value)
    net.layers[0].freeze()
    net.layers[1].set_dtype(dtype)
    return net


def snapshot(session):
    arrays = tree_flatten([session.model.parameters(), session.optimizer.state])
    mine = [(k, v) for k, v in arrays if isinstance(v, mx.array) and "pulse" not in k]
    return {name: models.as_numpy(value).tobytes() for name, value in mine}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    Session(optim.Adam(0.1), model=model()).train(0).optimizer.save_checkpoint(folder, [1.5, "é"])
    return folder


@pytest.fixture(scope="module")
def refusal(saved, tmp_path_factory):
    """The error for a copy of `saved` in which some files hold other bytes, or are missing."""
    folder, session = tmp_path_factory.mktemp("damaged"), Session(optim.Adam(0.1), model=model())
    before = snapshot(session)

    def attempt(files):
        shutil.copytree(saved, folder, dirs_exist_ok=True)
        for name, data in files.items():
            (folder / name).unlink() if data is None else (folder / name).write_bytes(data)
        with pytest.raises(CheckpointError) as caught:
            session.optimizer.load_checkpoint(folder)
        assert snapshot(session) == before
        return str(caught.value)

    return attempt


def file_of(saved, is_manifest):
    path = saved / MANIFEST if is_manifest else tensor_file(saved)
    return path.name, bytearray(path.read_bytes())


def sealed(fields):
    """A manifest with a right checksum, made as checkpoint/FORMAT.md says."""
    text = json.dumps(fields | {"manifest_sha256": "0" * 64}).encode()
    return text.replace(b"0" * 64, hashlib.sha256(text).hexdigest().encode(), 1)


def resealed(saved, data):
    fields = json.loads((saved / MANIFEST).read_text())
    fields["tensors"] |= {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    return {MANIFEST: sealed(fields), fields["tensors"]["file"]: data}


@seed(1)
@settings(max_examples=200, deadline=None, database=None)
@given(st.booleans(), st.data())
def test_any_changed_byte_is_refused(saved, refusal, is_manifest, data):
    name, content = file_of(saved, is_manifest)
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    assert name in refusal({name: content})


@seed(2)
@settings(max_examples=100, deadline=None, database=None)
@given(st.booleans(), st.data())
def test_any_change_of_length_is_refused(saved, refusal, is_manifest, data):
    name, content = file_of(saved, is_manifest)
    shorter = st.integers(0, len(content) - 1).map(lambda size: content[:size])
    longer = st.binary(min_size=1, max_size=4).map(lambda tail: content + tail)
    assert name in refusal({name: data.draw(shorter | longer)})


@seed(3)
@settings(max_examples=100, deadline=None, database=None)
@given(
    st.sampled_from(["format", "version", "tensors", "optimizers", "frozen_crc32"]),
    st.recursive(
        st.none() | st.booleans() | st.integers(2) | st.text(max_size=5),
        lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["file", "bytes"]), inner),
        max_leaves=4,
    ),
)
def test_a_wrong_field_under_a_right_checksum_is_refused(saved, refusal, key, value):
    fields = json.loads((saved / MANIFEST).read_text())
    assert MANIFEST in refusal({MANIFEST: sealed(fields | {key: value})})


def test_even_a_change_of_white_space_is_refused(saved, refusal):
    name, content = file_of(saved, True)
    assert "checksum does not match" in refusal({name: content.replace(b"\n", b" ", 1)})


def test_damage_is_found_in_any_part_of_a_long_file(saved, refusal, monkeypatch):
    name, content = file_of(saved, False)
    monkeypatch.setattr(checkpoints, "_READ_BYTES", len(content) // 4)
    for place in (0, len(content) // 2, -1):
        changed = content.copy()
        changed[place] ^= 1
        assert "checksum does not match" in refusal({name: changed})
    assert Session(optim.Adam(0.1), model=model()).optimizer.load_checkpoint(saved) == [1.5, "é"]


@pytest.mark.parametrize("is_manifest", [True, False])
def test_a_missing_file_is_named(saved, refusal, is_manifest):
    name, _ = file_of(saved, is_manifest)
    assert f"{name}: No such file" in refusal({name: None})


def test_a_newer_format_asks_for_an_upgrade(saved, refusal):
    message = refusal({MANIFEST: b'{"format": "sharded-optim checkpoint", "version": 2}'})
    assert "format version 2" in message and "Upgrade" in message


@pytest.mark.parametrize("offsets", [[0, 4], [0, 10**9], [-4, 28], None])
def test_a_wrong_header_under_a_right_checksum_is_refused(saved, refusal, offsets):
    _, content = file_of(saved, False)
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    header["master/layers.1.weight"]["data_offsets"] = offsets
    text = json.dumps(header).encode()
    data = len(text).to_bytes(8, "little") + text + content[end:]
    assert "master/layers.1.weight" in refusal(resealed(saved, data))


def test_a_file_in_another_writers_order_loads(saved, tmp_path):
    mx.save_safetensors(str(tmp_path / "other"), mx.load(str(tensor_file(saved))))
    data = (tmp_path / "other.safetensors").read_bytes()
    assert data != tensor_file(saved).read_bytes()
    for name, content in resealed(saved, data).items():
        (tmp_path / name).write_bytes(content)
    first, second = (Session(optim.Adam(0.1), model=model()) for _ in "ab")
    untouched = snapshot(first)
    first.optimizer.load_checkpoint(saved)
    second.optimizer.load_checkpoint(tmp_path)
    assert snapshot(first) == snapshot(second) != untouched


def all_trainable():
    net = model()
    net.unfreeze()
    return net


@pytest.mark.parametrize(
    ("optimizer", "make", "keywords", "named"),
    [
        (
            optim.Adam,
            lambda: model(width=6),
            {},
            "layers.1.weight is F32[4, 2] there and F32[6, 2]",
        ),
        (optim.Adam, lambda: model(frozen_value=2.0), {}, "the frozen layers.0.weight"),
        (optim.Adam, all_trainable, {}, "the optimizer of layers.0.weight is none there"),
        (optim.AdamW, model, {}, "layers.1.weight is Adam there and AdamW here"),
        (optim.Adam, lambda: model(dtype=mx.bfloat16), {"master_dtype": "model"}, "BF16[4, 2]"),
    ],
)
def test_another_model_or_optimizer_is_named_on_every_rank(saved, optimizer, make, keywords, named):
    def rank(_):
        session = Session(optimizer(0.1), model=make(), **keywords)
        before = snapshot(session)
        message = on_every_rank(CheckpointError, lambda: session.optimizer.load_checkpoint(saved))
        assert snapshot(session) == before
        session.train(0)
        return message

    for message in run_ranks(2, rank):
        assert named in message and str(saved) in message
