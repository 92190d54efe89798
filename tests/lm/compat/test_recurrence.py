"""Layers of the gated delta rule train in chunks: with mlx-lm's results, in far less memory."""

import json
import warnings

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models import gated_delta
from mlx_lm.tuner import trainer
from mlx_lm.tuner.callbacks import TrainingCallback

import sharded_lm
from sharded_lm import lora, plan
from sharded_lm.compat import delta_proofs, delta_rule
from sharded_lm.compat.delta_rule import in_spans
from sharded_lm.compat.recurrence import recurrence_that_fits
from sharded_optim.gather.tiles import blocks
from sharded_optim.layout.surroundings import Surroundings
from sharded_optim.testing import run_ranks
from tests.support import models, textbook
from tests.support.marks import slow
from tests.support.parity import assert_same_weights, read_files, trainer_run, wrap
from tests.support.planning import peak
from tests.support.tiny_model import CONFIG, DATA, write_model
from tests.zoo.configs import build

LOOP = gated_delta.gated_delta_ops
HYBRID = {"model_type": "qwen3_5", "num_hidden_layers": 2, "full_attention_interval": 2}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 16}
HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}


def sample(tokens, per_channel=False, width=8, rate=-3.0):
    """q, k, v, the gate's logarithm, beta and a state. A few gates underflow to zero."""
    rng = np.random.default_rng(tokens)
    q, k = rng.normal(size=(2, 2, tokens, 2, width))
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    v = rng.normal(size=(2, tokens, 4, width - 2))
    beta = rng.uniform(0, 2, (2, tokens, 4))
    logs = -np.exp(rng.normal(rate, 3, (*beta.shape, width) if per_channel else beta.shape))
    state = rng.normal(size=(2, 4, width - 2, width))
    return [mx.array(array.astype(np.float32)) for array in (q, k, v, logs, beta, state)]


def results(rule, arrays, mask=None):
    def run(q, k, v, logs, beta, state):
        return rule(q, k, v, mx.exp(logs), beta, state, mask)

    values, gradients = mx.vjp(run, arrays, [mx.sin(arrays[2]), mx.sin(arrays[5])])
    return [*values, *gradients]


def assert_close(got, want, tolerance=1e-4):
    for ours, theirs in zip(got, want, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        ours, theirs = (np.array(array.astype(mx.float32)) for array in (ours, theirs))
        assert np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs)


@pytest.mark.parametrize("masked", [False, True], ids=["whole", "masked"])
@pytest.mark.parametrize("per_channel", [False, True], ids=["gate a head", "gate a channel"])
@pytest.mark.parametrize("tokens", [1, 64, 275])
def test_values_and_gradients_equal_the_loops(tokens, per_channel, masked):
    arrays, mask = sample(tokens, per_channel), None
    if masked:
        places = np.arange(tokens)
        mask = mx.array(np.stack([places >= tokens // 3, places % 5 > 0]))
    assert_close(results(in_spans, arrays, mask), results(LOOP, arrays, mask))


def test_one_key_repeated_with_no_decay_loses_no_digits():
    q, k, v, logs, beta, state = sample(128)
    k = mx.broadcast_to(k[:, :1], k.shape)
    arrays = [q, k, v, mx.zeros_like(logs), mx.full(beta.shape, 1.9), state]
    assert_close(results(in_spans, arrays), results(LOOP, arrays))


def test_gates_that_keep_nothing_give_finite_gradients():
    arrays = sample(70, rate=4.0)
    assert (mx.exp(arrays[3]) == 0).mean() > 0.3
    assert_close(results(in_spans, arrays), results(LOOP, arrays))


def test_half_precision_is_no_further_from_float32_than_the_loop_is():
    q, k, v, logs, beta, state = sample(70)
    q, k, v, beta = (array.astype(mx.bfloat16) for array in (q, k, v, beta))
    arrays = [q, k, v, logs, beta, state]
    exact = results(LOOP, [array.astype(mx.float32) for array in arrays])
    for ours, theirs, truth in zip(results(in_spans, arrays), results(LOOP, arrays), exact):
        assert ours.dtype == theirs.dtype
        errors = [mx.linalg.norm(got - truth) / mx.linalg.norm(truth) for got in (ours, theirs)]
        assert errors[0] <= 1.1 * errors[1] + 1e-5


def test_the_state_starts_at_zero():
    q, k, v, logs, beta, _ = sample(9)
    assert_close(in_spans(q, k, v, mx.exp(logs), beta), LOOP(q, k, v, mx.exp(logs), beta))


def peak_of(rule, tokens):
    arrays = sample(tokens, width=64)
    mx.eval(arrays)
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(results(rule, arrays))
    return mx.get_peak_memory() - before


@pytest.mark.long
def test_backward_keeps_far_less_than_a_state_a_token():
    state_bytes = sample(1, width=64)[5].nbytes
    assert peak_of(LOOP, 128) > 128 * state_bytes
    growth = peak_of(in_spans, 2048) - peak_of(in_spans, 1024)
    assert growth < 1024 * state_bytes / 6

    def in_one_span(*arrays):
        return in_spans(*arrays, span=arrays[0].shape[1])

    assert peak_of(in_one_span, 1024) - peak_of(in_one_span, 512) > 512 * state_bytes / 6


@pytest.fixture(scope="module")
def hybrid():
    return build("qwen3_5")


def test_the_loop_is_back_when_the_last_run_ends_however_it_ends(hybrid):
    first, second = recurrence_that_fits(hybrid, True), recurrence_that_fits(hybrid, True)
    with pytest.raises(KeyboardInterrupt), second:
        with first:
            assert gated_delta.gated_delta_ops is in_spans
        assert gated_delta.gated_delta_ops is in_spans
        raise KeyboardInterrupt
    assert gated_delta.gated_delta_ops is LOOP


def test_other_models_change_nothing():
    with recurrence_that_fits(models.llama(), True):
        assert gated_delta.gated_delta_ops is LOOP


def test_an_mlx_lm_that_no_longer_loops_is_left_alone(hybrid, monkeypatch):
    def chunked(q, k, v, g, beta, state=None, mask=None):
        return in_spans(q, k, v, g, beta, state, mask)

    monkeypatch.setattr(gated_delta, "gated_delta_ops", chunked)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with recurrence_that_fits(hybrid, True):
            assert gated_delta.gated_delta_ops is chunked


def scales_queries(q, k, v, g, beta, state=None, mask=None):
    return LOOP(1.02 * q, k, v, g, beta, state, mask)


def stops_a_gradient(q, k, v, g, beta, state=None, mask=None):
    return LOOP(q, k, v, g, mx.stop_gradient(beta), state, mask)


def ignores_the_mask(q, k, v, g, beta, state=None, mask=None):
    return LOOP(q, k, v, g, beta, state)


def takes_more(q, k, v, g, beta, state=None, mask=None, *, scale):
    return LOOP(scale * q, k, v, g, beta, state, mask)


@pytest.mark.parametrize("other", [scales_queries, stops_a_gradient, ignores_the_mask, takes_more])
def test_another_rule_is_kept_with_a_warning(other, hybrid, monkeypatch):
    monkeypatch.setattr(gated_delta, "gated_delta_ops", other)
    with pytest.warns(RuntimeWarning, match="its own loop"), recurrence_that_fits(hybrid, True):
        assert gated_delta.gated_delta_ops is other


def test_the_trial_draws_nothing_from_mlxs_generator():
    mx.random.seed(3)
    want = mx.random.uniform().item()
    mx.random.seed(3)
    assert delta_proofs.chunks_match.__wrapped__(LOOP)
    assert mx.random.uniform().item() == want


def test_a_block_that_reaches_our_function_can_be_called_again_in_backward(hybrid):
    with recurrence_that_fits(hybrid, True):
        found = Surroundings(map(type, hybrid.layers[0].modules()), methods=["__call__"])
    assert "_by_chunks" in found.names and not found.unknown


@pytest.fixture
def chunked(monkeypatch):
    """The lengths of the spans that were computed in chunks, other than those of the trial."""
    assert delta_proofs.chunks_match(LOOP)
    lengths, by_chunks = set(), delta_rule._by_chunks
    note = lengths.add

    def noting(chunk, state, *columns):
        note(columns[0].shape[1])
        return by_chunks(chunk, state, *columns)

    monkeypatch.setattr(delta_rule, "_by_chunks", noting)
    return lengths


OTHERS = ["bailing_moe_v3", "kimi_k3", "kimi_linear", "olmo_hybrid", "qwen3_5_moe", "qwen3_next"]


@pytest.mark.parametrize("name", ["qwen3_5", *map(slow, OTHERS)])
def test_each_architecture_gets_stocks_gradients(name, chunked, record_property):
    model = build(name)
    model.train()
    batch = mx.array(np.random.default_rng(0).integers(0, 50, (2, 71))), mx.array([[0, 70]] * 2)

    def gradients():
        tree = nn.value_and_grad(model, trainer.default_loss)(model, *batch)[1]
        return [gradient for _, gradient in tree_flatten(tree)]

    want = gradients()
    with recurrence_that_fits(model, True):
        assert_close(gradients(), want, 1e-3)
    assert chunked == {70}
    record_property("compatibility", ("Recurrent layers", name, "in chunks"))


class Rules(TrainingCallback):
    def __init__(self):
        self.seen = set()

    def on_train_loss_report(self, _):
        self.seen.add(gated_delta.gated_delta_ops)


def rows():
    rng = np.random.default_rng(0)
    return [(rng.integers(1, 50, size).tolist(), 5) for size in (70, 75, 81, 90)]


def saved_by(stage, folder, checkpoint=False, **keywords):
    model = build("qwen3_5")
    folder.mkdir()
    args = trainer.TrainingArgs(
        batch_size=2,
        iters=2,
        adapter_file=str(folder / "adapters.safetensors"),
        grad_checkpoint=checkpoint,
    )
    np.random.seed(0)
    optimizer, rules = wrap(optim.SGD(0.1), model, stage, **keywords), Rules()
    sharded_lm.train(model, optimizer, rows(), None, args=args, training_callback=rules)
    assert rules.seen == {in_spans if stage else LOOP}
    return read_files(folder)["adapters.safetensors"][1]


@pytest.fixture(scope="module")
def textbooks():
    """With mlx-lm's own loop over the tokens."""
    model = build("qwen3_5")
    updates = textbook.updates_of(textbook.from_offsets(rows()), 2, count=2)
    textbook.train(model, optim.SGD(0.1), updates)
    return models.weights_of(model)


@pytest.mark.parametrize(
    ("stage", "checkpoint"), [slow(0, False), slow(1, False), (3, False), (3, True)]
)
def test_saved_weights_equal_the_textbooks(stage, checkpoint, hybrid, textbooks, tmp_path):
    got = saved_by(stage, tmp_path / "run", checkpoint)
    assert_same_weights(got, textbooks, models.weights_of(hybrid))
    assert gated_delta.gated_delta_ops is LOOP


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("tile_tokens", "checkpoint"), [(96, False), (40, True)], ids=["by rows", "by positions too"]
)
def test_recurrent_blocks_are_tiled(
    tile_tokens, checkpoint, hybrid, textbooks, tmp_path, monkeypatch
):
    tiles, in_tiles = [], blocks.in_tiles

    def counting(tasks, *rest):
        tiles.extend(len(task.cuts.slices) for task in tasks)
        return in_tiles(tasks, *rest)

    monkeypatch.setattr(blocks, "in_tiles", counting)
    got = saved_by(3, tmp_path / "run", checkpoint, tile_tokens=tile_tokens)
    assert_same_weights(got, textbooks, models.weights_of(hybrid))
    assert set(tiles) == {2} and len(tiles) >= len(hybrid.layers)


def test_two_ranks_save_the_textbooks_weights(textbooks, tmp_path):
    copies = [build("qwen3_5"), build("qwen3_5")]
    keywords = {"train": sharded_lm.train, "data": rows(), "iters": 2}
    first, _ = run_ranks(
        2, lambda _: trainer_run(copies.pop(), optim.SGD(0.1), 3, tmp_path, **keywords)
    )
    assert_same_weights(first.files["adapters.safetensors"][1], textbooks, first.start)
    assert gated_delta.gated_delta_ops is LOOP


@pytest.mark.parametrize("stage", [0, 3])
def test_the_command_goes_in_chunks_except_at_stage_0(stage, chunked, tmp_path):
    flags = f"--model {write_model(tmp_path / 'model', **HYBRID)} --data {DATA} --train --iters 1"
    flags += f" --num-layers 2 --batch-size 1 --val-batches 1 --zero-stage {stage} --optimizer sgd"
    lora.run([*flags.split(), "--adapter-path", str(tmp_path / "run")])
    assert bool(chunked) == (stage == 3)


def test_the_plan_traces_whole_rows_in_chunks_except_at_stage_0(chunked, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | HYBRID))
    flags = f"--model {tmp_path} --ranks 1 --batch-size 1 --num-layers -1 --max-seq-length 321"
    args = plan.parse(flags.split())
    stock = peak(args, 0)
    assert not chunked
    ours = peak(args, 3)
    assert chunked == {256, 64, 32}  # The last is the planner's look for a loop.
    assert ours == peak(args, 3, skip_blocks=False)
    assert ours.total < stock.total / 2
