"""A disk that fails gives one clear error on every rank, and leaves nothing behind."""

import os
import re
import resource
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx_lm.tuner.trainer import train as stock_train

import sharded_lm
from sharded_optim import ClusterError, ShardedOptimizer
from sharded_optim.disk.scratch import Scratch
from sharded_optim.distributed.cluster import Cluster
from tests.disk.test_offload import ROWS, load
from tests.support import cluster, models
from tests.support.parity import Losses, loop_run, trainer_run
from tests.support.tiny_model import write_model


def fill_up():
    """No file may grow any more, as on a full disk."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, resource.RLIM_INFINITY))


def overwrite():
    with open("model/model.safetensors", "r+b") as file:
        file.seek(-100, os.SEEK_END)
        file.write(bytes(100))


def replace():
    os.replace(shutil.copy("model/model.safetensors", "other"), "model/model.safetensors")


def cut_short_in_the_next_step():
    """After the ranks have met, so that MLX's own read fails."""
    meet = Cluster.meet

    def meet_and_cut(self, activity, *args, **kwargs):
        meet(self, activity, *args, **kwargs)
        if activity == "a training step":
            Cluster.meet = meet
            os.truncate("model/model.safetensors", 20_000)

    Cluster.meet = meet_and_cut


FAULTS = {
    "full": ("all", fill_up, "cannot use .* for offloading: File too large"),
    "vanished": ("all", lambda: shutil.rmtree("scratch"), "cannot use .* for offloading"),
    "overwritten": ("frozen", overwrite, "model.safetensors changed while"),
    "replaced": ("frozen", replace, "model.safetensors changed while"),
}


def train_until(strike, offload, trainer, source, folder):
    class Striking(Losses):
        def on_train_loss_report(self, info):
            if info["iteration"] == 3 and mx.distributed.init().rank() == 1:
                strike()

    def train(*args, training_callback):
        (sharded_lm.train if trainer == "ours" else stock_train)(
            *args, training_callback=Striking()
        )

    shutil.rmtree("model", ignore_errors=True)
    model = load(shutil.copytree(source, "model"), "all" if offload == "all" else "lora")
    keywords = {"offload": offload, "offload_dir": "scratch"}
    trainer_run(
        model, optim.SGD(0.1), 3, folder, train=train, keywords=keywords, data=ROWS, iters=6
    )


def assert_the_last_save_is_from_before(output):
    assert [path.name[:7] for path in output.glob("0*")] == ["0000002"]
    weights = mx.load(str(output / "adapters.safetensors"))
    assert all(mx.isfinite(value).all() for value in weights.values())


def meet_faults(source):
    messages = {}
    for name, (offload, strike, _) in FAULTS.items():
        for trainer in ("stock", "ours"):
            try:
                train_until(strike, offload, trainer, source, Path(name, trainer))
            except (OSError, ClusterError) as error:
                messages[f"{name}, {trainer}"] = str(error)
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
            mx.enable_compile()
    return messages


@pytest.mark.long
def test_a_fault_on_one_rank_stops_all_and_nothing_is_saved_after_it(tmp_path):
    source = write_model(tmp_path / "source")
    for messages in cluster.launch(2, meet_faults, tmp_path, source):
        for name, (offload, _, pattern) in FAULTS.items():
            for trainer in ("stock", "ours"):
                with pytest.raises(OSError, match=pattern):
                    raise OSError(messages[f"{name}, {trainer}"])
                output = tmp_path / "rank0" / name / trainer / "rank0"
                assert_the_last_save_is_from_before(output)
            model = load(source, "all" if offload == "all" else "lora")
            optimizer = ShardedOptimizer(optim.SGD(0.1), model)
            optimizer.load_checkpoint(output / "checkpoints" / "0000002")
            assert optimizer.step.item() == 2


def fail_a_read(trainer, source):
    train_until(cut_short_in_the_next_step, "frozen", trainer, source, Path("out"))


@pytest.mark.long
@pytest.mark.parametrize("trainer", ["stock", "ours"])
def test_a_read_that_fails_inside_a_step_ends_every_rank(trainer, tmp_path):
    command = cluster.call(fail_a_read, trainer, write_model(tmp_path / "source"))
    other, struck = cluster.outcomes(2, command, tmp_path, deadline=100)
    assert other.status == struck.status == 1
    assert "model.safetensors changed while" in struck.output.splitlines()[-1]
    assert re.search("lost rank 1|changed while", other.output.splitlines()[-1])
    assert_the_last_save_is_from_before(tmp_path / "rank0/out/rank0")


def test_nothing_is_evaluated_after_a_failed_read(tmp_path):
    mx.save(str(path := tmp_path / "array.npy"), mx.ones(10_000))
    optimizer = ShardedOptimizer(optim.SGD(0.1), models.Net(), offload="all", offload_dir=tmp_path)
    lone = optimizer._sharding.cluster
    lone.agreed = mx.load(str(path))
    os.truncate(path, 1000)
    with pytest.raises(OSError, match="could not read offloaded"):
        lone.drain()
    with pytest.raises(ClusterError, match=r"earlier fault.*could not read offloaded"):
        lone.meet("a save")


def test_too_little_space_is_refused_with_the_model_untouched(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5000))
    model = models.Net()
    before = models.weights_of(model)
    with pytest.raises(OSError, match=r"needs [\d.]+ kB in .* and 5.0 kB is free"):
        ShardedOptimizer(optim.Adam(0.1), model, offload="all", offload_dir=tmp_path)
    np.testing.assert_equal(models.weights_of(model), before)


@pytest.mark.parametrize("folder", ["unmounted/scratch", "file", "/sys/kernel"])
def test_a_folder_that_cannot_be_used_is_refused(folder, tmp_path):
    if folder.startswith("/") and sys.platform != "linux":
        pytest.skip("only Linux has a folder that is read-only for root too")
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"cannot use .* choose an offload_dir"):
        ShardedOptimizer(optim.SGD(0.1), models.Net(), offload="all", offload_dir=tmp_path / folder)


def train_and_end(folder, killed):
    train_and_end.run = loop_run(
        models.Net(), optim.Adam(0.1), 3, offload="all", offload_dir=folder
    )
    assert any(Path(folder).rglob("*.npy"))
    if killed:
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.long
def test_scratch_goes_at_exit_or_the_next_start_and_a_live_runs_stays(tmp_path):
    shared = tmp_path / "shared"
    live = Scratch(shared, 0)
    (shared / "the user's own").mkdir()
    (killed,) = cluster.outcomes(1, cluster.call(train_and_end, shared, True), tmp_path)
    assert killed.status == -signal.SIGKILL and len(list(shared.iterdir())) == 3
    cluster.launch(1, train_and_end, tmp_path, shared, False)
    assert set(shared.iterdir()) == {live.path, shared / "the user's own"}
