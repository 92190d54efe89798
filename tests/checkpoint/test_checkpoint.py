"""A checkpoint holds the whole state, and loads on any ranks at any stage."""

import errno
import gc
import os

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_flatten

from sharded_optim import ClusterError, ShardedOptimizer
from sharded_optim.checkpoint import manifest
from sharded_optim.layout import pieces
from sharded_optim.testing import rehearse, run_ranks
from tests.support import models
from tests.support.checkpoints import Session, contents, listing, on_every_rank, tensor_file
from tests.support.marks import slow
from tests.support.parity import assert_same_weights


class Normalized(optim.SGD):
    """Looks at all gradients at once, so its state cannot be sharded."""

    def apply_gradients(self, gradients, parameters):
        return super().apply_gradients(optim.clip_grad_norm(gradients, 0.5)[0], parameters)


OPTIMIZERS = {
    "sgd": lambda: optim.SGD(0.05, momentum=0.9),
    "adamw": lambda: optim.AdamW(optim.cosine_decay(1e-2, 8), eps=1e-6, bias_correction=True),
    "muon": lambda: optim.Muon(0.02),
    "adafactor": lambda: optim.Adafactor(0.02, beta_1=0.9, relative_step=False),
    "multi": lambda: optim.MultiOptimizer(
        [optim.Muon(0.02), optim.Adam(0.01, eps=1e-6)], [lambda _, weight: weight.ndim == 2]
    ),
    "whole": lambda: Normalized(0.05, momentum=0.9),
}
pytestmark = pytest.mark.filterwarnings("ignore:Normalized works on all", "ignore:Stage 1 cannot")


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Net's matrices then span up to five pieces, and its vectors share one."""
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 48)


def own(group, folder):
    """Only rank 0 has `folder`. No other rank may make or need its own."""
    return folder if group.rank() == 0 else folder.parent / "elsewhere" / folder.name


def net(dtype):
    model = models.Net()
    model.set_dtype(dtype)
    return model


def save(folder, name="adamw", ranks=2, stage=3, dtype=mx.float32, **keywords):
    def rank(group):
        session = Session(OPTIMIZERS[name](), stage, net(dtype), **keywords).train(0, 1)
        session.optimizer.save_checkpoint(own(group, folder), {"rank": group.rank()})
        return session.train(2, 3).weights()

    return run_ranks(ranks, rank, backend="jaccl")[0]


def load(folder, name="adamw", ranks=2, stage=3, dtype=mx.float32, **keywords):
    """What a checkpoint written straight after loading holds, and the weights two steps on."""
    again = folder.with_name("again")

    def rank(group):
        session = Session(OPTIMIZERS[name](), stage, net(dtype), **keywords).train(9)
        assert session.optimizer.load_checkpoint(own(group, folder)) == {"rank": 0}
        assert session.optimizer.step.item() == 2
        session.optimizer.save_checkpoint(own(group, again))
        return session.train(2, 3).weights()

    weights = run_ranks(ranks, rank, backend="jaccl")
    assert not (folder.parent / "elsewhere").exists()
    return contents(again), weights


def assert_identical(got, want):
    assert got.keys() == want.keys()
    for name in want:
        np.testing.assert_array_equal(got[name], want[name], name)


@pytest.mark.parametrize("name", ["sgd", "adamw", "muon", "adafactor", "whole"])
def test_checkpoint_holds_the_plain_optimizers_state_by_name(name, tmp_path):
    save(tmp_path / "saved", name)
    plain = Session(OPTIMIZERS[name](), 0).train(0, 1)
    want = {f"master/{key}": value for key, value in tree_flatten(plain.model.parameters())}
    for path, value in tree_flatten(plain.optimizer.state):
        owner, _, key = path.rpartition(".")
        want[f"state/{owner}/{key}" if owner else f"optimizer/0/{key}"] = value
    got = mx.load(str(tensor_file(tmp_path / "saved")))
    assert {key for key in got if not key.startswith("status/")} == want.keys()
    for key, value in want.items():
        assert (got[key].shape, got[key].dtype) == (value.shape, value.dtype), key
        assert np.linalg.norm(np.array(got[key] - value)) <= 1e-4 * np.linalg.norm(value), key


def assert_moves(name, targets, folder):
    save(folder, name)
    want = Session(OPTIMIZERS[name](), 0).train(0, 1, 2, 3).weights()
    for ranks, stage in targets:
        state, weights = load(folder, name, ranks, stage)
        assert state == contents(folder)
        for got in weights:
            assert_same_weights(got, want, models.weights_of(models.Net()))


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("adamw", [(3, 2), (8, 1)]),
        slow("muon", [(1, 3), (3, 1)]),
        slow("adafactor", [(1, 2), (3, 3)]),
        ("multi", [(1, 1)]),
        ("whole", [(1, 2)]),
    ],
)
def test_state_saved_on_two_ranks_loads_on_others(name, targets, tmp_path):
    assert_moves(name, targets, tmp_path / "saved")


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_state_saved_on_two_ranks_loads_on_all_others_at_all_stages(name, tmp_path):
    assert_moves(name, [(n, stage) for n in (1, 3, 8) for stage in (1, 2, 3)], tmp_path / "saved")


@pytest.mark.parametrize(
    ("stage", "keywords"),
    [
        (1, {"dtype": mx.bfloat16}),
        (2, {"dtype": mx.bfloat16}),
        (3, {"dtype": mx.bfloat16, "master_dtype": "model"}),
        (3, {"dtype": mx.float16}),
        (2, {"compute_dtype": mx.bfloat16}),
    ],
)
def test_loading_and_going_on_equals_never_stopping(stage, keywords, tmp_path):
    want = save(tmp_path / "saved", stage=stage, **keywords)
    state, weights = load(tmp_path / "saved", stage=stage, **keywords)
    assert state == contents(tmp_path / "saved")
    for got in weights:
        assert_identical(got, want)


def test_checkpoint_does_not_depend_on_pieces_or_units(tmp_path, monkeypatch):
    save(tmp_path / "saved")
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 2**23)
    state, _ = load(tmp_path / "saved", units=["blocks.0.layers.1"])
    assert state == contents(tmp_path / "saved")


def test_loss_scale_passes_only_between_runs_that_scale(tmp_path):
    def scale_after_loading(folder, **keywords):
        session = Session(optim.SGD(0.05), **keywords)
        session.optimizer.load_checkpoint(tmp_path / folder)
        return session.optimizer._sharding.status.scale.item()

    scaled = Session(optim.SGD(0.05), compute_dtype=mx.float16).optimizer
    first = scaled._sharding.status.scale.item()
    scaled._sharding.status.state["loss_scale"] = mx.array(first / 4)
    scaled.save_checkpoint(tmp_path / "scaled")
    Session(optim.SGD(0.05)).optimizer.save_checkpoint(tmp_path / "plain")
    assert scale_after_loading("scaled", compute_dtype=mx.float16) == first / 4
    assert scale_after_loading("scaled") == 1
    assert scale_after_loading("plain", compute_dtype=mx.float16) == first > 1


@pytest.mark.parametrize("stage", [1, 3])
def test_rank_zeros_running_statistics_are_saved(stage, tmp_path):
    def rank(group):
        def session():
            model = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm(3))
            model.layers[0].weight, model.layers[0].bias = mx.ones((3, 5)), mx.ones(3)
            return Session(optim.SGD(0.1), stage, model)

        first, second = session(), session()
        mx.eval(first.model(models.net_batch(0, group.rank())[0]))
        first.optimizer.save_checkpoint(tmp_path / "saved")
        second.optimizer.load_checkpoint(tmp_path / "saved")
        return [s.model.layers[1].running_mean.tolist() for s in (first, second)]

    (saved, loaded), (other, loaded_there) = run_ranks(2, rank)
    assert saved == loaded == loaded_there != other


def test_half_accumulated_gradients_are_neither_saved_nor_kept_by_a_load(tmp_path):
    session = Session(OPTIMIZERS["sgd"]()).train(0)
    session.optimizer.save_checkpoint(tmp_path / "clean")
    mx.eval(session.gradients(5), session.optimizer.state)
    session.optimizer.save_checkpoint(tmp_path / "midway")
    assert contents(tmp_path / "midway") == contents(tmp_path / "clean")
    session.optimizer.load_checkpoint(tmp_path / "midway")
    assert_identical(session.train(1).weights(), Session(OPTIMIZERS["sgd"]()).train(0, 1).weights())


def test_saving_in_place_replaces_the_checkpoint_and_nothing_else(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    session = Session(OPTIMIZERS["sgd"]())
    for step in (0, 1):
        session.train(step).optimizer.save_checkpoint(tmp_path, step)
    session.optimizer.save_checkpoint(tmp_path, "the same state")
    assert listing(tmp_path) == ["checkpoint.json", "notes.txt", tensor_file(tmp_path).name]
    fresh = Session(OPTIMIZERS["sgd"]())
    assert fresh.optimizer.load_checkpoint(tmp_path) == "the same state"
    assert_identical(fresh.weights(), session.weights())


@pytest.mark.parametrize("in_place", [False, True])
def test_a_disk_that_fails_at_any_sync_leaves_the_old_checkpoint_or_the_new(
    in_place, tmp_path, monkeypatch
):
    fsync, left, seen = os.fsync, [None], []

    def failing(descriptor):
        if left[0] is not None:
            left[0] -= 1
            if left[0] < 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    def rank(group):
        optimizer = Session(optim.SGD(0.1), model=nn.Linear(5, 3)).optimizer
        for allowed in range(20):
            folder, left[0] = tmp_path / str(allowed) / "saved", None
            if in_place:
                optimizer.learning_rate = 0.25
                optimizer.save_checkpoint(folder, 0.25)
            optimizer.learning_rate = 0.5
            mx.eval(mx.distributed.all_sum(mx.array(1)))
            if group.rank() == 0:
                left[0] = allowed
            try:
                optimizer.save_checkpoint(folder, 0.5)
                return allowed
            except (OSError, ClusterError) as error:
                assert "No space left on device. Free some space" in str(error)
            extra = None
            if folder.exists():
                extra = optimizer.load_checkpoint(folder)
                assert extra == optimizer.learning_rate.item()
            seen.append(extra)
            mx.eval(mx.distributed.all_sum(mx.array(1)))

    monkeypatch.setattr(os, "fsync", failing)
    first, second = run_ranks(2, rank)
    assert first == second >= 4
    assert set(seen) == {0.25 if in_place else None, 0.5}
    assert list(tmp_path.rglob("*.partial")) == []


@pytest.mark.parametrize("target", ["file", "file/below"])
def test_a_file_in_the_way_is_an_error_on_every_rank(target, tmp_path):
    (tmp_path / "file").write_text("mine")

    def rank(_):
        optimizer = Session(optim.SGD(0.1)).optimizer
        errors = (OSError, ClusterError)
        return on_every_rank(errors, lambda: optimizer.save_checkpoint(tmp_path / target))

    for message in run_ranks(2, rank):
        assert f"Rank 0 cannot write {tmp_path / target}: Not a directory" in message
    assert listing(tmp_path) == ["file"]


def test_extra_that_could_not_be_read_back_is_refused(tmp_path, monkeypatch):
    optimizer = Session(optim.SGD(0.1)).optimizer
    with pytest.raises(TypeError, match="JSON"):
        optimizer.save_checkpoint(tmp_path / "saved", mx.array(1))
    monkeypatch.setattr(manifest, "MAX_JSON_BYTES", 5000)
    for size in (4800, 6000):
        with pytest.raises(ValueError, match="smaller `extra`"):
            optimizer.save_checkpoint(tmp_path / "saved", "x" * size)
    assert listing(tmp_path) == []


@pytest.mark.parametrize(("ranks", "stage"), [(1, 1), (4, 1), (4, 2), (4, 3), (8, 3)])
@pytest.mark.usefixtures("short_rows")
def test_saving_and_loading_stay_within_the_steps_peak(ranks, stage, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 2**23)

    def peak(action):
        mx.synchronize()
        mx.reset_peak_memory()
        action()
        mx.synchronize()
        return mx.get_peak_memory()

    def step():
        gradients = nn.value_and_grad(model, lambda m: m(mx.array([[1, 2]])).mean())(model)[1]
        optimizer.update(model, nn.average_gradients(gradients))
        del gradients
        mx.eval(model.state, optimizer.state)

    gc.collect()
    with rehearse(ranks):
        model = models.llama(layers=8, width=128, dtype=mx.bfloat16)
        optimizer = ShardedOptimizer(optim.AdamW(1e-3), model, stage=stage)
        limit = peak(step)
        peaks = [
            peak(lambda: optimizer.save_trainable_weights(tmp_path / "weights")),
            peak(lambda: optimizer.save_checkpoint(tmp_path / "saved")),
            peak(lambda: optimizer.load_checkpoint(tmp_path / "saved")),
        ]
        resting = mx.get_active_memory()
    print(f"step {limit}, weights, save and load {peaks}, at rest {resting}")
    assert max(peaks) <= limit
    # A few pieces of one block's float32 state, where the whole state is 24 such pieces.
    assert max(peaks) - resting <= 4 * tensor_file(tmp_path / "saved").stat().st_size / 24
