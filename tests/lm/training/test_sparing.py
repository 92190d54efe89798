"""A run computes only what its result needs, and keeps to its budget by itself."""

import contextlib
import json
import os
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

from examples.benchmarks import popular
from sharded_lm import lora, plan
from sharded_lm.compat.recomputation import recomputing
from sharded_lm.objectives.sft import Sft
from sharded_lm.planning import auto
from sharded_lm.planning.planner import MARGIN, Planner
from sharded_lm.rows.batch import micro_batch
from sharded_lm.rows.layout import Layout
from sharded_lm.rows.sequence import Sequence
from sharded_lm.rows.sizes import _PRICE_OF_A_PASS, Prices, histories_of
from sharded_lm.training import steering
from sharded_lm.training.lower import LowerOutputs
from sharded_optim.integration import Cluster, Speeds, sparing_repeats
from tests.lm.training.test_batches import weights
from tests.lm.training.test_resume import metrics
from tests.support import cluster, models, textbook
from tests.support.parity import assert_same_weights
from tests.support.tiny_model import write_model
from tests.zoo.configs import build


def flops_over_those_needed(folder, kind, more=""):
    """As a plan counts an update's products, for Qwen3-4B's shape."""
    popular.write_config(folder, popular.MODELS["Qwen3-4B"] | popular.FOUR_BITS)
    popular.write_rows(folder, popular.lengths_of(kind, 8), *popular.ROWS[kind][2:])
    if "dpo" in more:
        rows = map(json.loads, (folder / "train.jsonl").read_text().splitlines())
        pairs = [r | {"chosen": r["completion"], "rejected": r["completion"][::-1]} for r in rows]
        (folder / "train.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    flags = f"--model {folder} --data {folder} --ranks 1 --mask-prompt --num-layers -1 --iters 2"
    slow = Speeds.of_a_mac(1e-12)
    rates = {
        name: rate if "product" in name or "quantized" in name else 1e30
        for name, rate in slow.rates.items()
    }
    planner = Planner(plan.parse(f"{flags} {more}".split()), speeds=[replace(slow, rates=rates)])
    counted = planner.times(planner.given(2)).compute * len(planner.workload.usual)
    needed = 0
    for update in planner.workload.usual:
        sequences = [sequence for bundle in update for sequence in bundle]
        distinct = len(np.unique(histories_of(sequences, 2048, -1, share=True))) - 1
        # Two products for each frozen weight, and three and a half for attention's two.
        needed += 4 * distinct * 36 * 2560 * (2 * 4096 + 2 * 1024 + 3 * 9728)
        needed += sum(
            7 * 36 * 4096 * len(s) ** 2 + 4 * s.targets * 2560 * 151936 for s in sequences
        )
    return counted / needed


@pytest.mark.skipif(mx.default_device() == mx.cpu, reason="A CPU computes the masked scores too")
@pytest.mark.parametrize(
    ("kind", "more"), [*((kind, "") for kind in popular.ROWS), ("chats", "--objective dpo")]
)
def test_an_updates_flops_are_those_of_its_distinct_tokens(kind, more, tmp_path, monkeypatch):
    monkeypatch.undo()  # The real prices.
    print(ratio := flops_over_those_needed(tmp_path, kind, more))
    assert 1 <= ratio <= 1.15


def rows_of(lengths, shared=0):
    rng = np.random.default_rng(0)
    start = rng.integers(1, 60, shared).tolist()
    return [(Sequence.after(start + rng.integers(1, 60, n).tolist(), shared),) for n in lengths]


def test_a_batch_computes_each_distinct_token_once_and_the_head_at_targets():
    prices = Prices.of(models.llama(1))
    batch = micro_batch(rows_of([10, 20, 30, 3], shared=200), 2048, prices)
    assert batch.inputs.shape == (4, 256)
    assert (batch.distinct.places.size, batch.targets.size, batch.weights.sum()) == (288, 64, 63)
    full = micro_batch(rows_of([256] * 4), 2048, prices)
    assert full.distinct is None and full.places is None


def test_on_a_gpu_a_narrow_model_keeps_mlx_lms_shape_unless_many_tokens_are_spared(monkeypatch):
    monkeypatch.undo()  # The real prices.
    prices = Prices.of(models.llama(1))
    few, many = (micro_batch(rows_of([n, n, n, 3 * n]), 2048, prices) for n in (20, 200))
    assert (few.distinct is None) == (mx.default_device() == mx.gpu)
    assert many.distinct is not None


def test_a_model_that_is_not_known_to_be_causal_computes_all_its_tokens():
    model = models.llama(1)
    assert Prices.of(model).spares
    model.layers[0].__class__ = type("Own", (type(model.layers[0]),), {})
    assert not Prices.of(model).spares


@pytest.mark.parametrize("recomputes", [False, True])
def test_with_dropout_the_gradient_is_that_of_the_masks_drawn(recomputes):
    model = models.tuned(models.llama(2), "lora", dropout=0.5).train()
    model.update(nn.utils.tree_map(lambda w: w + 0.05, model.trainable_parameters()))
    batch = micro_batch(rows_of([9, 40, 20], shared=30), 2048, Prices.of(model))
    assert batch.distinct.owners is not None

    def step():
        mx.random.seed(3)
        return nn.value_and_grad(model, Sft().of_pass)(model, [batch], [None], mx.array(0.02))

    with (
        sparing_repeats(model.layers),
        recomputing(model) if recomputes else contextlib.nullcontext(),
    ):
        (before, _), gradients = step()
        optim.SGD(1e-3).update(model, gradients)
        (after, _), _ = step()
    norm = optim.clip_grad_norm(gradients, 1)[1].item()
    assert (before - after).item() / (1e-3 * norm**2) == pytest.approx(1, abs=0.02)


def test_a_block_that_leaves_keys_for_another_keeps_their_gradient_when_others_are_recomputed():
    model, tokens = build("afm7").train(), mx.arange(24)[None]
    step = nn.value_and_grad(model, lambda: model(tokens).square().mean())
    want = dict(nn.utils.tree_flatten(step()[1]))
    with recomputing(model):
        got = dict(nn.utils.tree_flatten(step()[1]))
    assert all(mx.allclose(got[name], want[name], atol=1e-6) for name in want)


def test_kept_outputs_that_have_changed_on_the_disk_are_computed_again(tmp_path):
    model, rows = models.tuned(models.llama(3), "lora", layers=1), rows_of([20, 9])
    batch, sequences = micro_batch(rows, 2048, None), [row[0] for row in rows]
    with contextlib.ExitStack() as held:
        lower = LowerOutputs(model, Cluster(None, 60), 2, str(tmp_path), held)

        def output():
            return lower.added_to([batch], [sequences])[0].lower[:, :8]

        first = output()
        assert mx.array_equal(output(), first) and lower.tokens_read == 29
        os.pwrite(lower._file, b"damaged", 0)
        assert mx.array_equal(output(), first) and lower.tokens_read == 29
    assert not list(tmp_path.iterdir())


def under_a_low_plan(flags):
    """On a rank of its own. The plan's peaks are a third too low."""
    peak = Planner.peak

    def low(*args, **keywords):
        true = peak(*args, **keywords)
        return replace(true, total=true.total * 2 // 3, activations=true.activations * 2 // 3)

    Planner.peak = low
    auto._ask_child = lambda _, question, *__: auto.asdict(auto._choose(*question))
    lora.run(flags)


@pytest.mark.long
@pytest.mark.parametrize(
    ("sizes", "more", "said"),
    [
        ({"intermediate_size": 512}, "--batch-size 4", "computes more blocks again"),
        (
            {"hidden_size": 256, "intermediate_size": 1024},
            "--batch-size 1 --max-seq-length 33",
            "less of the weights",
        ),
    ],
    ids=["activations", "weights"],
)
def test_a_run_whose_plan_is_a_third_too_low_steps_down(sizes, more, said, tmp_path):
    model = write_model(tmp_path / "model", num_hidden_layers=8, **sizes)
    rows = (json.dumps({"text": "~^|{}"[n] + "~^|" * 42}) + "\n" for n in range(4))
    (tmp_path / "train.jsonl").write_text("".join(rows))
    flags = f"--model {model} --data {tmp_path} --train --num-layers -1 --iters 8 {more}"
    flags = f"{flags} --optimizer sgd --learning-rate 0.01 --steps-per-report 1".split()
    planner = Planner(plan.parse([*flags, "--ranks", "1"]))
    budget = int(0.7 * MARGIN * planner.peak(planner.given(2)).total)
    if "weights" in said:
        flags += ["--offload", "frozen"]
        budget = int(0.8 * (model / "model.safetensors").stat().st_size)
    env = {"MLX_DISABLE_COMPILE": "1"}
    cluster.launch(1, under_a_low_plan, tmp_path, [*flags, "--memory-budget", str(budget)], env=env)
    out = tmp_path / "rank0/adapters"
    peaks = [row["peak_bytes"] for row in metrics(out)]
    assert peaks[0] > budget >= max(peaks[2:])
    assert said in (tmp_path / "log0").read_text()
    start, want, _ = textbook.command(flags)
    assert_same_weights(weights(out), want, start)


def test_rows_follow_the_ranks_speeds_as_they_change(command, monkeypatch):
    taken, deal = [], Layout.deal

    def noting(layout, bundles):
        dealt = deal(layout, bundles)
        if mx.distributed.init().rank() == 0 and len(bundles) == 12:
            taken.append(sum(len(parts[0].bundles) for parts in dealt))
        return dealt

    def speed():
        is_first = mx.distributed.init().rank() == 0
        return 1.0 if is_first == (len(taken) < 3) else 3.0

    monkeypatch.setattr(Layout, "deal", noting)
    monkeypatch.setattr(steering, "probe_speed", speed)
    monkeypatch.setattr(steering, "PROBE_BYTES", -1)
    # On a GPU, rows as short as these would not be worth another pass.
    monkeypatch.setitem(_PRICE_OF_A_PASS, mx.gpu, _PRICE_OF_A_PASS[mx.cpu])
    monkeypatch.setattr(steering, "_SECONDS_BETWEEN_PROBES", 0)
    mx.disable_compile()
    flags = "--batch-size 12 --iters 7 --zero-stage 2 --val-batches 0"
    out = command(flags, ranks=2)
    assert taken[0] == 6 and taken[1] < 5 and taken[-1] > 7
    start, want, _ = textbook.command(command.argv(flags))
    assert_same_weights(weights(out), want, start)
