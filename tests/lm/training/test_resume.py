"""Stopping `sharded_lm.train` and resuming it equals never stopping."""

import functools
import json
import shutil
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx_lm.tuner import trainer

import sharded_lm
from sharded_lm.rows.order import Order
from sharded_lm.rows.sequence import Sequence
from sharded_lm.rows.sizes import padded
from sharded_optim import CheckpointError, ClusterError, ShardedOptimizer
from sharded_optim.testing import run_ranks
from tests.support import models
from tests.support.checkpoints import contents, listing, on_every_rank, raw, tensor_file

# Three batches an epoch, so that a short run shuffles several times.
ROWS = models.rows(6, longest=9)


class Tiny(nn.Module):
    """Draws random numbers, and changes buffers in its forward pass."""

    def __init__(self, statistics=True):
        super().__init__()
        mx.random.seed(0)
        self.table = nn.Embedding(64, 4)
        self.norm = nn.BatchNorm(4, track_running_stats=statistics)
        self.head = nn.Linear(4, 64)
        self.dropout = nn.Dropout(0.3)

    def __call__(self, tokens):
        return self.head(self.dropout(self.norm(self.table(tokens))))


class Interrupted(Exception):
    pass


class Reports(list):
    """Empty, and so false, as a callback may well be."""

    def __init__(self, crash_at):
        self.crash_at, self.train, self.valid = crash_at, {}, {}

    def on_train_loss_report(self, info):
        if info["iteration"] == self.crash_at:
            raise Interrupted
        self.train[info["iteration"]] = info["train_loss"]

    def on_val_loss_report(self, info):
        self.valid[info["iteration"]] = info["val_loss"]


def on_a_rank(folder, *, stage=3, rate=None, crash_at=None, seed=0, train=None, **keywords):
    group, reports = mx.distributed.init(), Reports(crash_at)
    model = Tiny(keywords.pop("statistics", True))
    optimizer = optim.AdamW(rate or optim.cosine_decay(0.05, 12))
    optimizer = ShardedOptimizer(optimizer, model, stage=stage)
    ours = {k: keywords.pop(k) for k in ("resume", "keep_checkpoints", "loss") if k in keywords}
    defaults = {"batch_size": 2, "iters": 6, "val_batches": 1, "steps_per_report": 1}
    defaults |= {"steps_per_eval": 4, "steps_per_save": 2}
    home = folder if group.rank() == 0 else folder.with_name("elsewhere")
    args = trainer.TrainingArgs(adapter_file=home / "adapters.safetensors", **defaults | keywords)
    np.random.seed(seed)
    mx.random.seed(seed + group.rank())
    train = train or sharded_lm.train
    try:
        train(model, optimizer, ROWS, ROWS, args, training_callback=reports, **ours)
    except Interrupted:
        assert crash_at
    return reports


def run(folder, ranks=1, **keywords):
    reports = run_ranks(ranks, lambda _: on_a_rank(folder, **keywords), backend="jaccl")[0]
    assert not folder.with_name("elsewhere").exists()
    return reports


def files(folder):
    weights = {path.name: raw(path) for path in folder.glob("*.safetensors")}
    return weights | {path.name: contents(path) for path in folder.glob("checkpoints/*")}


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def steady(rows):
    return [(r["iteration"], r["loss"], r["grad_norm"], r["learning_rate"]) for r in rows]


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    folder = tmp_path_factory.mktemp("straight")
    run(folder)
    return folder


@pytest.fixture
def out(straight, tmp_path):
    """A finished run's folder, to change."""
    return shutil.copytree(straight, tmp_path / "out")


@pytest.mark.parametrize(
    ("ranks", "stage", "accumulation", "save", "crashes"),
    [(2, 3, 3, 4, [6, 9]), (2, 1, 2, 3, [8]), (1, 2, 1, 1, [1, 2, 4, 5, 8]), (1, 3, 4, 1, [3, 7])],
)
def test_resuming_equals_never_stopping(ranks, stage, accumulation, save, crashes, tmp_path):
    keywords = {"grad_accumulation_steps": accumulation, "steps_per_save": save}
    go = functools.partial(run, ranks=ranks, stage=stage, iters=10, **keywords)
    want, seed = go(tmp_path / "straight"), 0
    for crash_at in [*crashes, None]:
        got = go(tmp_path / "out", resume=True, crash_at=crash_at, seed=seed)
        assert got.train.items() <= want.train.items()
        # From the first checkpoint on, the seed must not matter.
        seed += bool(listing(tmp_path / "out/checkpoints"))
    assert min(got.train) > 1
    if ranks == 1:  # For several, see the next test.
        assert got.valid[9] == want.valid[9]
    assert files(tmp_path / "out") == files(tmp_path / "straight")
    assert steady(metrics(tmp_path / "out")) == steady(metrics(tmp_path / "straight"))


@pytest.mark.parametrize("stage", [1, 3])
def test_validation_on_several_ranks_resumes_exactly(stage, tmp_path):
    """With no running statistics, since a resume gives every rank those of rank 0."""
    go = functools.partial(run, ranks=2, stage=stage, statistics=False, steps_per_eval=2)
    want = go(tmp_path / "straight")
    go(tmp_path / "out", crash_at=3)
    got = go(tmp_path / "out", resume=True, seed=1)
    assert min(got.train) == 3
    assert [got.valid[3], got.valid[5]] == [want.valid[3], want.valid[5]]
    assert want.valid[3] != want.valid[5]


def test_another_seed_gives_other_weights(straight, tmp_path):
    run(tmp_path, seed=1)
    assert raw(tmp_path / "adapters.safetensors") != raw(straight / "adapters.safetensors")


def test_with_a_loss_of_ones_own_the_files_are_the_stock_trainers(tmp_path):
    (tmp_path / "stock").mkdir()
    run(tmp_path / "stock", train=trainer.train)
    run(tmp_path / "ours", loss=lambda *batch: trainer.default_loss(*batch))
    assert len(files(tmp_path / "stock")) == 4
    assert files(tmp_path / "stock").items() <= files(tmp_path / "ours").items()


def test_three_steps_and_three_more_equal_six(straight, tmp_path):
    run(tmp_path, iters=3)
    assert listing(tmp_path / "checkpoints") == ["0000002", "0000003"]
    assert list(run(tmp_path, resume=True).train) == [4, 5, 6]
    assert files(tmp_path) == files(straight)


def test_a_loss_that_draws_in_validation_resumes_exactly(tmp_path):
    def noisy(*batch):
        value, tokens = trainer.default_loss(*batch)
        return value * mx.random.uniform(), tokens

    run(tmp_path / "straight", loss=noisy)
    run(tmp_path / "out", loss=noisy, crash_at=3)
    run(tmp_path / "out", loss=noisy, resume=True)
    assert files(tmp_path / "out") == files(tmp_path / "straight")


def test_a_run_resumes_on_other_ranks_at_another_stage(out):
    assert list(run(out, ranks=2, stage=1, iters=8, resume=True).train) == [7, 8]
    assert mx.load(str(tensor_file(out / "checkpoints/0000008")))["optimizer/0/step"].item() == 8


def test_resuming_nothing_starts_afresh_and_says_so(straight, tmp_path, capsys):
    run(tmp_path, resume=True)
    assert "starting afresh" in capsys.readouterr().out
    assert files(tmp_path) == files(straight)


def test_resuming_a_finished_run_only_writes_its_weights(straight, out):
    (out / "adapters.safetensors").unlink()
    assert run(out, resume=True).train == {}
    assert files(out) == files(straight) and metrics(out) == metrics(straight)


@pytest.mark.parametrize(("keep", "kept"), [(0, []), (1, [6]), (2, [4, 6]), (5, [2, 4, 6])])
def test_the_last_few_checkpoints_are_kept(keep, kept, tmp_path):
    run(tmp_path, keep_checkpoints=keep)
    assert sorted(int(path.name) for path in tmp_path.glob("checkpoints/*")) == kept
    assert len(list(tmp_path.glob("*.safetensors"))) == 4


@pytest.mark.parametrize("mistake", [{}, {"crash_at": 1}])
def test_a_fresh_run_sets_an_earlier_one_aside_as_a_folder_that_resumes(
    mistake, straight, out, capsys
):
    run(out, iters=1, seed=1, **mistake)
    assert f"--adapter-path {out}/earlier-1, and --resume" in capsys.readouterr().out
    assert files(out / "earlier-1") == files(straight)
    assert metrics(out / "earlier-1") == metrics(straight)
    assert list(run(out / "earlier-1", iters=7, resume=True).train) == [7]
    if not mistake:
        assert listing(out / "checkpoints") == ["0000001"]
        assert [row["iteration"] for row in metrics(out)] == [1]


def test_a_damaged_checkpoint_falls_back_to_the_older_and_says_so(tmp_path, capsys):
    run(tmp_path / "out", ranks=2, iters=4)
    want, damaged = files(tmp_path / "out"), tensor_file(tmp_path / "out/checkpoints/0000004")
    damaged.write_bytes(damaged.read_bytes()[:-1])
    assert list(run(tmp_path / "out", ranks=2, iters=4, resume=True).train) == [3, 4]
    said = capsys.readouterr().out
    assert f"{damaged} is damaged" in said and "older checkpoint 0000002" in said
    shutil.rmtree(tmp_path / "out/checkpoints/0000004.unusable-1")
    assert files(tmp_path / "out") == want


def test_with_no_usable_checkpoint_every_rank_stops_and_nothing_is_touched(out):
    for name in ("0000004", "0000006"):
        tensor_file(out / "checkpoints" / name).unlink()
    before = sorted(out.rglob("*"))
    resume = functools.partial(on_a_rank, out, resume=True)
    for message in run_ranks(2, lambda _: on_every_rank(CheckpointError, resume)):
        assert "checkpoints/0000006/state-" in message
    assert sorted(out.rglob("*")) == before


def test_a_checkpoint_with_no_place_in_the_data_is_not_resumed(tmp_path):
    ShardedOptimizer(optim.AdamW(0.1), Tiny()).save_checkpoint(tmp_path / "checkpoints/0000002")
    with pytest.raises(CheckpointError, match="not written by sharded_lm"):
        run(tmp_path, resume=True)


def test_only_our_own_unfinished_files_are_cleared_away(out):
    ours = [out / ".0000008_adapters.safetensors.partial", out / "checkpoints/.0000008.partial/a"]
    theirs = [out / ".download.partial", out / "checkpoints/2024", out / "checkpoints/best/a"]
    for path in ours + theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("")
    run(out, resume=True, iters=7)
    assert [path for path in ours + theirs if path.exists()] == theirs


def test_changed_settings_take_effect_and_are_noted(tmp_path, capsys):
    run(tmp_path, iters=2, rate=0.5)
    run(tmp_path, iters=3, rate=0.25, batch_size=3, resume=True)
    said = capsys.readouterr().out
    assert "learning rate is now 0.25" in said and "batch_size was 2 and is 3" in said
    assert [row["learning_rate"] for row in metrics(tmp_path)] == [0.5, 0.5, 0.25]


def errors_before_the_first_step(folder):
    def never(*_):
        raise AssertionError("training began")

    start = functools.partial(on_a_rank, folder, loss=never)
    return run_ranks(2, lambda _: on_every_rank((OSError, ClusterError), start))


@pytest.mark.parametrize("blocked", ["out", "out/checkpoints", "out/adapters.safetensors/a"])
def test_an_unwritable_folder_is_found_before_the_first_step(blocked, tmp_path):
    (tmp_path / blocked).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / blocked).write_text("")
    for message in errors_before_the_first_step(tmp_path / "out"):
        assert f"Rank 0 cannot write {tmp_path / blocked.removesuffix('/a')}: " in message


def test_a_full_disk_is_found_before_the_first_step(straight, out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    for message in errors_before_the_first_step(out):
        assert f"cannot write {out}: a save takes" in message and "Free some space" in message
    assert files(out) == files(straight)


def test_a_disk_that_will_fill_later_gets_a_note(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=20_000))
    run(tmp_path / "short", iters=1)
    assert "will take" not in capsys.readouterr().out
    run(tmp_path / "long", crash_at=1)
    assert "this run's saves will take" in capsys.readouterr().out


def test_bad_arguments_are_refused(tmp_path):
    with pytest.raises(ValueError, match="keep_checkpoints must be 0 or more"):
        run(tmp_path, keep_checkpoints=-1)
    with pytest.raises(ValueError, match="resume needs a ShardedOptimizer"):
        sharded_lm.train(Tiny(), optim.SGD(0.1), ROWS, resume=True)
    with pytest.raises(ClusterError, match="differ in resume"):
        run_ranks(2, lambda group: on_a_rank(tmp_path, resume=group.rank() == 0))


def test_metrics_has_a_row_per_report_with_the_worst_ranks_peak(tmp_path, monkeypatch):
    monkeypatch.setattr(mx, "get_peak_memory", lambda: 100 + mx.distributed.init().rank())
    reports = run(tmp_path / "out", ranks=2, iters=5, steps_per_report=2)
    rows = metrics(tmp_path / "out")
    assert {row["iteration"]: row["loss"] for row in rows} == reports.train
    assert list(reports.train) == [2, 4, 5]
    assert all(row["peak_bytes"] == 101 and row["tokens_per_second"] > 0 for row in rows)


def test_metrics_holds_the_true_gradient_norm(straight):
    model = Tiny()
    mx.random.seed(0)
    first = [Sequence.after(ROWS[row][0], 0) for row in Order(0, len(ROWS)).rows(0, 2)]
    first.sort(key=len, reverse=True)
    size = padded(len(first[0]), 2048)
    tokens = mx.array(np.stack([np.pad(row.tokens, (0, size - len(row))) for row in first]))
    lengths = mx.array([[0, len(sequence) - 1] for sequence in first])  # With no padding.
    gradients = nn.value_and_grad(model, trainer.default_loss)(model, tokens, lengths)[1]
    want = optim.clip_grad_norm(gradients, 1.0)[1].item()
    assert metrics(straight)[0]["grad_norm"] == pytest.approx(want, rel=1e-5)


@pytest.mark.filterwarnings("ignore:All ranks skipped")
def test_metrics_stays_json_when_the_loss_is_not_finite(tmp_path):
    def broken(*batch):
        value, tokens = trainer.default_loss(*batch)
        return value * float("nan"), tokens

    run(tmp_path, iters=1, loss=broken)
    (row,) = metrics(tmp_path)
    assert (row["loss"], row["grad_norm"], row["skipped_steps"]) == (None, None, 1)


def test_a_row_torn_by_a_kill_is_dropped_on_resume(out):
    with open(out / "metrics.jsonl", "a") as file:
        file.write('{"iteration": 7, "lo')
    run(out, resume=True, iters=7)
    assert [row["iteration"] for row in metrics(out)] == list(range(1, 8))
