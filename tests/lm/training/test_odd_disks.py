"""Runs whose folders are on exFAT, or on a network share."""

import errno
import fcntl
import os
from pathlib import Path

import pytest

from sharded_lm.fusing import destination
from sharded_optim.checkpoint import files
from sharded_optim.disk.scratch import Scratch
from sharded_optim.errors import RankWarning
from tests.support.checkpoints import listing, raw

SAVES = "--iters 3 --save-every 1 --keep-checkpoints 1"


@pytest.fixture
def exfat(monkeypatch):
    """There macOS keeps the attributes of `x` in a file `._x`, which it removes with `x`."""
    publish, unlink = files.publish, os.unlink

    def publish_with_attributes(partial, path):
        publish(partial, path)
        if path.is_dir():
            for file in list(path.glob("[!.]*")):
                file.with_name(f"._{file.name}").touch()

    def unlink_both(path, *, dir_fd=None):
        # Whichever is listed first takes the other with it, so the order of a listing is moot.
        name = Path(path).name.removeprefix("._")
        unlink(path, dir_fd=dir_fd)
        for other in (name, f"._{name}"):
            if os.access(Path(path).with_name(other), os.F_OK, dir_fd=dir_fd):
                unlink(Path(path).with_name(other), dir_fd=dir_fd)

    monkeypatch.setattr(files, "publish", publish_with_attributes)
    monkeypatch.setattr(os, "unlink", unlink_both)


def leave_behind(folder):
    folder.mkdir(parents=True)
    (folder / "state").touch()
    (folder / "._state").touch()


def test_checkpoints_rotate_on_exfat(command, exfat, tmp_path, recwarn):
    leave_behind(tmp_path / "out" / "checkpoints" / ".0000009.partial")
    out = command(SAVES)
    assert os.listdir(out / "checkpoints") == ["0000003"]
    assert not [w for w in recwarn if "Could not remove" in str(w.message)]


def test_a_killed_runs_scratch_is_cleared_on_exfat(exfat, tmp_path):
    leave_behind(tmp_path / "sharded-optim-scratch-dead")
    Scratch(tmp_path, 0).remove()
    assert listing(tmp_path) == []


def test_a_fused_model_replaces_another_on_exfat(tmp_path, monkeypatch):
    replace = os.replace

    def move_both(source, target):
        replace(source, target)
        if (attributes := source.with_name(f"._{source.name}")).exists():
            replace(attributes, target.with_name(f"._{target.name}"))

    for folder in (tmp_path / "old", tmp_path / "new"):
        folder.mkdir()
        for name in ("config.json", "._config.json", "model.safetensors", "._model.safetensors"):
            (folder / name).write_text(folder.name)
    monkeypatch.setattr(os, "replace", move_both)
    destination.publish(tmp_path / "new", tmp_path / "old")
    assert [path.read_text() for path in (tmp_path / "old").iterdir()] == ["new"] * 4


def test_an_old_checkpoint_that_cannot_be_removed_only_warns(command, monkeypatch):
    unlink = os.unlink

    def refuse_states(path, **keywords):
        if Path(path).name.startswith("state-"):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        unlink(path, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", refuse_states)
        with pytest.warns(RuntimeWarning, match=r"Could not remove .*000000[12].* busy"):
            out = command(SAVES)
        # What is left over stops no later run either.
        with pytest.warns(RuntimeWarning, match="Could not remove"):
            command(f"{SAVES} --iters 4 --resume")
    assert [path.name for path in out.glob("checkpoints/[!.]*")] == ["0000004"]


def refuse_locks(*_):
    raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))


@pytest.mark.filterwarnings("ignore:.*cannot be locked")
def test_offloading_to_a_share_without_locks_gives_the_same_weights(command, tmp_path, monkeypatch):
    job = f"--iters 2 --offload all --offload-dir {tmp_path / 'share'}"
    usual = command(job, out="usual")
    monkeypatch.setattr(fcntl, "flock", refuse_locks)
    with pytest.warns(RankWarning, match="has no locks"):
        out = command(job)
    assert raw(out / "adapters.safetensors") == raw(usual / "adapters.safetensors")


def test_a_scratch_folder_without_a_lock_is_removed_by_its_own_run_alone(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(RankWarning, match="has no locks"):
        patch.setattr(fcntl, "flock", refuse_locks)
        unlocked = Scratch(tmp_path, 0)
    Scratch(tmp_path, 1).remove()
    assert unlocked.path.is_dir()
    unlocked.remove()
    assert listing(tmp_path) == []
