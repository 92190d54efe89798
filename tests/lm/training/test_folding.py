"""With tiles an update's micro-batches go through each unit together, and nothing else changes."""

from collections import Counter

import mlx.core as mx
import mlx.optimizers as optim
import pytest
from mlx_lm.tuner.trainer import default_loss

import sharded_lm
from sharded_optim import ShardedOptimizer
from sharded_optim.disk.frozen import Frozen
from sharded_optim.disk.spill import Spill
from sharded_optim.gather.tiles.trial import trials_are_assumed, trials_assumed
from sharded_optim.integration import side_by_side
from sharded_optim.testing import fake, run_ranks
from tests.lm.training.test_batches import LONG, MASKED, ROWS, folder_of, weights
from tests.lm.training.test_resume import metrics
from tests.support import cluster, models
from tests.support.parity import assert_same_run, assert_same_weights, trainer_run

# Three batches an epoch, so that shuffles, validations, saves and the end all fall inside folds.
DATA = [(tokens, len(tokens) // 3) for tokens, _ in models.rows(6)]
AWKWARD = {"data": DATA, "batch_size": 2, "iters": 10, "grad_accumulation_steps": 4}
AWKWARD |= {"steps_per_eval": 3, "steps_per_save": 5}
TILES = {"tile_tokens": 40}


def trained(kind, stage, folder, train=sharded_lm.train, keywords=TILES, **args):
    model = models.tuned(models.llama(2), kind)
    args |= {"train": train, "keywords": keywords}
    return trainer_run(
        model, optim.SGD(0.1), stage, f"{folder}/{kind}{len(keywords)}", **AWKWARD | args
    )


def on_two_ranks(*arguments, **keywords):
    mx.disable_compile()
    return run_ranks(2, lambda _: trained(*arguments, **keywords))


def assert_as_unfolded(kind, stage, folder, **keywords):
    wanted = on_two_ranks(kind, 1, folder, **keywords | {"keywords": {}})
    for got, want in zip(on_two_ranks(kind, stage, folder, **keywords), wanted):
        assert_same_run(got, want)


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "stage", "more"),
    [("all", 2, {}), ("all", 3, {"offload": "all", "shares": [1, 2]}), ("qlora", 3, {})],
)
def test_losses_and_files_are_those_of_an_unfolded_run(kind, stage, more, tmp_path, capsys):
    assert_as_unfolded(kind, stage, tmp_path, keywords=TILES | more)
    assert "weights again" not in capsys.readouterr().out


def test_an_update_in_folds_of_three_and_one_is_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr("sharded_lm.training.run.Run._fold_size", lambda *_: 3)
    assert_as_unfolded("all", 3, tmp_path)


def test_passes_side_by_side_see_their_callers_context():
    """Or a planner would evaluate a block's trial."""
    model = models.llama(1)
    ShardedOptimizer(optim.SGD(0.1), model, **TILES)
    with trials_assumed():
        assert side_by_side(model, [trials_are_assumed] * 2) == [True, True]


def on_a_real_rank():
    mx.disable_compile()
    assert_same_run(trained("all", 3, "."), trained("all", 1, ".", keywords={}))


@pytest.mark.long
def test_on_real_ranks(tmp_path):
    cluster.launch(2, on_a_real_rank, tmp_path)


def test_a_loss_of_ones_own_is_not_folded_and_the_run_says_so(tmp_path, capsys):
    def train(*arguments, **keywords):
        sharded_lm.train(*arguments, loss=lambda *given: default_loss(*given), **keywords)

    assert_as_unfolded("all", 3, tmp_path, train=train)
    assert "moves the weights again, because the loss" in capsys.readouterr().out


def test_a_float16_models_micro_batches_keep_their_weights(tmp_path):
    def norm(keywords):
        def on_rank(_):
            model, args = models.llama(2, dtype=mx.float16), AWKWARD | {"iters": 4}
            args |= {"train": sharded_lm.train, "keywords": keywords}
            run = trainer_run(model, optim.SGD(0.1), 3, tmp_path / str(len(keywords)), **args)
            return run.optimizer.grad_norm.item()

        return run_ranks(2, on_rank)[0]

    mx.disable_compile()
    assert norm(TILES) == pytest.approx(norm({}), rel=0.01)


@pytest.mark.long
@pytest.mark.parametrize("more", ["", "--row-shares 1,2 --batch-size 3"])
def test_a_resumed_command_with_empty_rows_equals_the_unfolded_one(more, command, model, tmp_path):
    mx.disable_compile()
    data = folder_of([*ROWS, LONG, LONG, *ROWS], tmp_path / "data")
    (data / "valid.jsonl").write_text((data / "train.jsonl").read_text())
    flags = f"{MASKED} --batch-size 2 --grad-accumulation-steps 3 --steps-per-eval 5 {more}"
    want = command(f"{flags} --iters 12", "want", 2, data)
    for iters in (6, 12):
        got = command(f"{flags} --iters {iters} --tile-tokens 64 --resume", "got", 2, data)
    assert_same_weights(weights(got), weights(want), weights(model, "model.safetensors"))
    for key in ("iteration", "loss"):
        ours, theirs = ([r[key] for r in metrics(f) if "loss" in r] for f in (got, want))
        assert ours == pytest.approx(theirs, rel=1e-4, nan_ok=True)


@pytest.fixture
def moved(monkeypatch):
    """Counts the bytes that all ranks send, read and write."""
    counts = Counter()

    def count(owner, name, label, size):
        real = getattr(owner, name)

        def counting(*arguments):
            result = real(*arguments)
            counts[label] += size(result, *arguments)
            return result

        monkeypatch.setattr(owner, name, counting)

    count(fake._FakeGroup, "collective", "sent", lambda _, group, name, x: x.nbytes)
    count(Spill, "put", "written", lambda _, spill, array: array.nbytes)
    count(Spill, "get_to_send", "read", lambda array, *_: array.nbytes)
    count(Frozen, "read", "read", lambda arrays, *_: sum(array.nbytes for array in arrays))
    return counts


@pytest.mark.long
def test_eight_micro_batches_move_what_one_does(moved, tmp_path):
    def in_an_update(accumulation, tile_tokens):
        totals = []
        for updates in (1, 2):
            args = {"iters": updates * accumulation, "grad_accumulation_steps": accumulation}
            args |= {"steps_per_eval": 99, "steps_per_save": 99, "steps_per_report": 99}
            args |= {"keywords": {"offload": "all", "tile_tokens": tile_tokens}}
            args |= {"train": sharded_lm.train, "data": models.rows(longest=20)}

            def on_rank(_, args=args):
                model = models.tuned(models.llama(3, 128), "mixed")
                trainer_run(model, optim.Adam(1e-3), 3, tmp_path, **args)

            moved.clear()
            run_ranks(2, on_rank)
            totals.append(moved.copy())
        return totals[1] - totals[0]

    one, folded, unfolded = in_an_update(1, 64), in_an_update(8, 64), in_an_update(3, None)
    for label in ("sent", "read", "written"):
        assert 0 < folded[label] <= 1.1 * one[label] < unfolded[label], label
