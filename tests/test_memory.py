"""Memory, measured by MLX's allocator."""

import gc
import itertools
from functools import partial
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import psutil
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner import trainer

from sharded_lm import lora
from sharded_lm.training.reports import Reports
from sharded_optim.distributed.collectives import Collectives
from sharded_optim.gather.functional.effects import Effects
from sharded_optim.testing import rehearse
from tests.support import cluster, models
from tests.support.parity import wrap
from tests.support.tiny_model import DATA, write_model

WIDTH = 256
BLOCK = (4 + 3 * 2) * WIDTH**2


def active():
    gc.collect()
    mx.synchronize()
    return mx.get_active_memory()


def nbytes(tree):
    return sum(array.nbytes for _, array in tree_flatten(tree))


def compiled_step(model, optimizer):
    state = [model.state, optimizer.state]
    gradient = nn.value_and_grad(model, trainer.default_loss)

    @partial(mx.compile, inputs=state, outputs=state)
    def step(tokens):
        loss, gradients = gradient(model, tokens, mx.array([[0, 1000]]))
        optimizer.update(model, nn.average_gradients(gradients))
        return loss

    # Metal's fused attention has no gradient on 8 tokens or fewer.
    return lambda length=9: mx.eval(step(mx.ones((1, length + 1), mx.int32)), state)


def measure(stage, kind="all", layers=4, dtype=mx.float32, steps=1, width=WIDTH, **keywords):
    """Bytes between steps, the peak of a step, and the bytes of the whole model."""
    before = active()
    model = models.tuned(models.llama(layers, width, dtype=dtype), kind)
    size = nbytes(model.parameters())
    step = compiled_step(model, wrap(optim.AdamW(1e-5), model, stage, **keywords))
    step()
    between = active() - before
    mx.reset_peak_memory()
    for _ in range(steps):
        step()
    return between, mx.get_peak_memory() - before, size


def rehearsed(ranks, *args, **keywords):
    with rehearse(ranks):
        return measure(*args, **keywords)


@pytest.mark.parametrize(
    ("stage", "master_dtype", "whole", "sharded"),
    [(1, mx.float32, 2, 12), (2, mx.float32, 2, 12), (3, mx.float32, 0, 12), (3, "model", 0, 6)],
)
def test_state_between_steps_falls_as_one_over_n(stage, master_dtype, whole, sharded):
    # Whatever an earlier test left that a step would free must not be taken off the figure.
    rehearsed(2, stage, layers=1, width=32, steps=0)
    for ranks in (2, 8):
        # Wide enough that Metal's 16 kB pages are small beside the shards.
        width = 512 if whole or sharded > 6 else 768
        between, _, size = rehearsed(
            ranks, stage, layers=2, width=width, dtype=mx.bfloat16, master_dtype=master_dtype
        )
        assert between / (size / 2) == pytest.approx(whole + sharded / ranks, rel=0.02)


def growth_with_depth(stage, kind):
    """What 12 more blocks add to a step's peak, beyond their shards, in whole blocks."""
    # One step's peak varies by a block with how far MLX queues ahead, so take the worst of several.
    # LoRA keeps more activations, which must stay small beside a block, even in Metal's pages.
    width = 384 if kind == "lora" else WIDTH
    # Fewer than eight of these blocks would not fill Metal's queue.
    depths = (4, 16) if mx.default_device() == mx.cpu else (8, 20)
    runs = (rehearsed(4, stage, kind, layers, steps=6, width=width) for layers in depths)
    (low, low_peak, _), (high, high_peak, _) = runs
    gradient_shards = 12 / 4 if kind == "all" else 0
    return ((high_peak - high) - (low_peak - low)) / (
        4 * BLOCK * (width / WIDTH) ** 2
    ) - gradient_shards


@pytest.mark.parametrize("kind", ["all", pytest.param("lora", marks=pytest.mark.slow)])
def test_gathered_weights_and_whole_gradients_do_not_pile_up_with_depth(kind):
    assert growth_with_depth(3, kind) < 1


def test_the_depth_check_notices_weights_that_are_not_released(monkeypatch):
    monkeypatch.setattr(Effects, "found", lambda _: "no layer can be replayed")
    assert growth_with_depth(3, "lora") > 8


def test_validation_holds_few_units():
    with rehearse(4):
        model = models.llama(16, WIDTH)
        optimizer = wrap(optim.SGD(0.1), model, 3)
        before = active()
        mx.reset_peak_memory()
        mx.eval(model(mx.ones((1, 2), mx.int32)))
    assert optimizer.stage == 3
    assert mx.get_peak_memory() - before < 3 * 4 * BLOCK


def test_a_quantized_base_takes_a_quarter_plus_three_units():
    layers = 16
    _, peak, size = rehearsed(4, 3, "qlora", layers)
    _, stock_peak, _ = rehearsed(4, 0, "qlora", layers)
    rest = stock_peak - size  # Activations and the adapters' training state.
    print(f"the base takes {(peak - rest) / size:.3f} of its bytes")
    assert peak - rest <= size / 4 + 3 * size / layers < size / 2


def test_the_update_never_holds_old_and_new_state():
    between, peak, size = rehearsed(2, 3, layers=40)
    # Old and new state together would add 1.5 times the model.
    assert peak - between < size / 2 + 0.25 * size


def test_loading_lazily_peaks_at_a_quarter_plus_one_unit(tmp_path):
    path = str(tmp_path / "model.safetensors")
    models.llama(12, WIDTH).save_weights(path)
    before = active()
    mx.reset_peak_memory()
    with rehearse(4):
        model = models.tuned(models.llama(12, WIDTH).load_weights(path), "lora")
        size = nbytes(model.parameters())
        wrap(optim.SGD(0.1), model, 3)
        adapters = nbytes(model.trainable_parameters())
    # Adapters stay whole, beside a shard of their momentum. The unit is held with its own shard.
    assert mx.get_peak_memory() - before < size / 4 + 1.25 * 4 * BLOCK + adapters


def real_peak(stage):
    return measure(stage, layers=16)[1]


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "stage"),
    [(2, 3)]
    + [
        pytest.param(*case, marks=pytest.mark.slow)
        for case in [(2, 1), (3, 1), (2, 2), (3, 2), (3, 3)]
    ],
)
def test_rehearsal_is_within_five_percent_of_real_ranks(ranks, stage, tmp_path):
    real = cluster.launch(ranks, real_peak, tmp_path, stage)
    assert rehearsed(ranks, stage, layers=16)[1] == pytest.approx(real[0], rel=0.05)


def test_rehearsed_stage_one_slices_averaged_gradients_as_real_ranks_do():
    with rehearse(2):
        model = models.llama(1)
        step = compiled_step(model, wrap(optim.SGD(0.1), model, 1))
        spy = mock.patch.object(
            Collectives,
            "start_reduce_scatter",
            autospec=True,
            side_effect=Collectives.start_reduce_scatter,
        )
        with spy as reduce_scatter:
            step()
    reduce_scatter.assert_not_called()


def test_memory_levels_off_over_steps_of_varying_length():
    with rehearse(2):
        model = models.llama(2, 64)
        step, levels = compiled_step(model, wrap(optim.AdamW(1e-5), model, 3)), []
        for length in itertools.islice(itertools.cycle([2, 9, 17, 4, 12]), 100):
            step(length)
            mx.synchronize()
            cached = mx.get_cache_memory()
            levels.append((mx.get_active_memory(), cached, psutil.Process().memory_info().rss))
    early, late = np.max(levels[20:60], axis=0), np.max(levels[60:], axis=0)
    assert np.all(late <= early * [1.001, 1.25, 1.02])


def test_a_bare_trainers_save_is_freed_before_the_next_step(tmp_path):
    peaks = []

    class Peaks:
        def on_train_loss_report(self, _):
            peaks.append(mx.get_peak_memory())
            mx.reset_peak_memory()

    def batches(**_):
        while True:
            mx.reset_peak_memory()  # After the save, and before the step.
            yield mx.ones((1, 10), mx.int32), mx.array([[0, 9]])

    with rehearse(2):
        model = models.llama(8, WIDTH)
        size, optimizer = nbytes(model.parameters()), wrap(optim.AdamW(1e-5), model, 3)
        args = trainer.TrainingArgs(iters=4, steps_per_report=1, steps_per_save=2)
        args.adapter_file, before = tmp_path / "adapters.safetensors", active()
        trainer.train(
            model, optimizer, None, args=args, iterate_batches=batches, training_callback=Peaks()
        )
    # The third step starts with the copy, which is no larger than the model, and then drops it.
    assert peaks[2] < max(before + 1.02 * size, peaks[1] + 0.4 * size)
    assert active() - before < 0.02 * size


def test_a_dropped_optimizer_and_model_leave_nothing_behind():
    before = active()
    rehearsed(2, 3, layers=2)
    assert active() - before < 1000


@pytest.mark.filterwarnings("ignore:This is a rehearsal")
@pytest.mark.parametrize("kind", ["full", "lora"])
def test_the_command_peaks_in_a_step_and_not_in_loading_or_saving(kind, tmp_path, monkeypatch):
    peaks = []

    def note(*_):
        peaks.append(mx.get_peak_memory() - before)
        mx.reset_peak_memory()

    monkeypatch.setattr(Reports, "report", note)
    model = write_model(
        tmp_path / "model", hidden_size=WIDTH, intermediate_size=2 * WIDTH, num_hidden_layers=10
    )
    flags = (
        f"--train --fine-tune-type {kind} --num-layers -1 --batch-size 4 --iters 3 --val-batches 1"
    )
    flags += " --steps-per-report 1 --save-every 2 --zero-stage 3"
    before = active()
    mx.reset_peak_memory()
    with rehearse(4):
        lora.run(
            [*flags.split(), f"--model={model}", f"--data={DATA}", f"--adapter-path={tmp_path}"]
        )
    note()
    # Only the second stretch holds nothing but a step.
    print(f"the whole command over a step: {max(peaks) / peaks[1]:.3f}")
    # A command buffer signals before it frees what it holds. So on Metal a block's float32 weights
    # and gradients may or may not still be there at a step's peak.
    late = 2 * 4 * BLOCK if mx.default_device() == mx.gpu else 0
    assert max(peaks) <= 1.05 * peaks[1] + late


def test_a_checkpoint_loads_a_piece_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr("sharded_optim.layout.pieces.PIECE_ELEMENTS", 2**16)
    optimizer = wrap(optim.SGD(0.1), nn.Linear(1024, 1024), 3)
    optimizer.save_checkpoint(tmp_path)
    before = active()
    mx.reset_peak_memory()
    optimizer.load_checkpoint(tmp_path)
    assert mx.get_peak_memory() - before < 4 * 1024**2 / 4
