"""Weights and state on disk give the results of those in memory."""

import contextlib
import gc
import math
import os
from functools import partial
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import mlx_lm
import numpy as np
import pytest
from mlx_lm.tuner.trainer import default_loss

from sharded_optim import ShardedOptimizer
from sharded_optim.compat.transforms import compile_is_on
from sharded_optim.disk import frozen
from sharded_optim.disk.files import WeightsFile
from sharded_optim.distributed.collectives import Collectives
from sharded_optim.plan.memory import machine_memory
from sharded_optim.testing import rehearse, run_ranks
from tests.support import cluster, models
from tests.support.marks import slow
from tests.support.parity import OPTIMIZERS, assert_same_run, loop_run, trainer_run
from tests.support.tiny_model import write_model

MOE = {"model_type": "mixtral", "num_local_experts": 3, "num_experts_per_tok": 2}
SHAPES = {
    "dense": {"tie_word_embeddings": False},
    "tied": {},
    "quantized": {"quantization": {"group_size": 32, "bits": 4}},
    "moe": MOE | {"tie_word_embeddings": False},
}
# The model, how it is tuned, what is offloaded, the optimizer, and the trainer's arguments.
CASES = {
    "dense, LoRA": ("dense", "lora", "frozen", "sgd", {}),
    "tied, DoRA": ("tied", "dora", "frozen", "sgd", {"grad_accumulation_steps": 2}),
    "quantized, LoRA": ("quantized", "lora", "frozen", "sgd", {}),
    "moe, LoRA": ("moe", "lora", "frozen", "sgd", {}),
    "dense, two blocks": ("dense", "mixed", "frozen", "adamw", {}),
    "dense, all": ("dense", "all", "all", "sgd", {}),
    "tied, all": ("tied", "all", "all", "sgd", {"grad_accumulation_steps": 2}),
    "tied, all, AdamW": ("tied", "all", "all", "adamw", {}),
    "quantized, all": ("quantized", "lora", "all", "adamw", {}),
    "moe, all": ("moe", "mixed", "all", "sgd", {}),
    # Last, because mlx-lm patches the blocks' class for good.
    "checkpointed": ("quantized", "lora", "frozen", "adamw", {"grad_checkpoint": True}),
    "checkpointed, all": ("tied", "mixed", "all", "sgd", {"grad_checkpoint": True}),
}
ROWS = models.rows(longest=32)
BATCH = mx.array([[5, 9, 5, 440, 0, 7]]), mx.array([[0, 5]])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, changes in SHAPES.items():
        write_model(folder / name, **changes)
    return folder


def load(folder, kind="lora", lazy=True):
    model, _ = mlx_lm.utils.load_model(Path(folder), lazy=lazy)
    mx.random.seed(0)
    return models.tuned(model, kind)


def copies_in(folder):
    """The sizes of the files there that are open. They have no names."""
    gc.collect()
    files = (one for one in gc.get_objects() if type(one) is WeightsFile)
    return [os.fstat(f.for_scans).st_size for f in files if Path(f.path).is_relative_to(folder)]


def compare_cases(saved, own_stream):
    def check(name, case):
        shape, kind, offload, optimizer, args = case
        runs = []
        for place in ("none", offload):
            # The reference is stock with SGD, and the run in memory with AdamW.
            stage = 0 if (place, optimizer) == ("none", "sgd") else 3
            keywords = {"offload": place, "offload_dir": "scratch"}
            model, folder = load(Path(saved, shape), kind), f"{name} {place}"
            run = partial(trainer_run, model, OPTIMIZERS[optimizer](), stage, folder)
            runs.append(run(keywords=keywords, data=ROWS, **args))
        runs[1].optimizer.unshard()
        assert_same_run(runs[1], runs[0])

    with mx.stream(mx.new_stream(mx.cpu)) if own_stream else contextlib.nullcontext():
        return cluster.verdicts(CASES, check)


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "own_stream"),
    [(1, True), slow(2, False), *(slow(n, n > 1) for n in (1, 2, 3))],
)
def test_the_trainer_saves_the_weights_of_a_run_in_memory(ranks, own_stream, saved, tmp_path):
    for verdicts in cluster.launch(ranks, compare_cases, tmp_path, saved, own_stream, deadline=500):
        assert verdicts == dict.fromkeys(CASES)


@pytest.mark.long
@pytest.mark.parametrize(
    "keywords",
    [
        {"lean_state": True},
        {"max_grad_norm": 0.05, "micro": 3},
        {"memory_budget": 9e9},
        slow({"stage": 2}),
        slow({"compute_dtype": mx.bfloat16}),
        slow({"optimizer": lambda: optim.Muon(0.01)}),
        slow({"optimizer": lambda: optim.Adafactor(0.01)}),
        {"loss": lambda model, x, y: models.net_loss(model, x, y) / (x[0, 0] > 0)},
    ],
    ids=["lean", "clipped", "kept", "stage 2", "cast", "Muon", "Adafactor", "not finite"],
)
@pytest.mark.filterwarnings("ignore:All ranks skipped")
def test_state_on_disk_changes_nothing_on_three_ranks(keywords, tmp_path):
    def run(offload):
        given = {"stage": 3, "optimizer": OPTIMIZERS["adamw"]} | keywords
        optimizer = given.pop("optimizer")()
        run = loop_run(
            models.Net(), optimizer, steps=8, offload=offload, offload_dir=tmp_path, **given
        )
        return run, run.optimizer.skipped_steps

    for (got, skips), (want, wanted_skips) in zip(
        *(run_ranks(3, lambda _, offload=offload: run(offload)) for offload in ("all", "none"))
    ):
        assert_same_run(got, want, tolerance=1e-6)
        assert skips == wanted_skips and bool(skips) == ("loss" in keywords)


@pytest.mark.parametrize(("first", "second"), [("all", "none"), ("none", "all")])
def test_a_checkpoint_passes_between_disk_and_memory(first, second, tmp_path):
    def steps(model, optimizer, numbers):
        for number in numbers:
            batch = models.net_batch(number, 0)
            optimizer.update(model, nn.value_and_grad(model, models.net_loss)(model, *batch)[1])

    def wrapped(offload):
        model = models.Net()
        return model, ShardedOptimizer(
            optim.Adam(0.01), model, offload=offload, offload_dir=tmp_path
        )

    runs = wrapped(first), wrapped(second)
    steps(*runs[0], range(2))
    runs[0][1].save_checkpoint(tmp_path / "saved")
    runs[1][1].load_checkpoint(tmp_path / "saved")
    for model, optimizer in runs:
        steps(model, optimizer, range(2, 4))
        optimizer.unshard()
    np.testing.assert_equal(*(models.weights_of(model) for model, _ in runs))
    assert compile_is_on()


@pytest.mark.parametrize("lazy", [True, False])
def test_only_weights_that_are_in_no_open_file_are_copied(lazy, saved, tmp_path):
    gc.collect()
    source = write_model(tmp_path / "model", rope_theta=1e3, hidden_size=48) / "model.safetensors"
    before, model, want = (
        source.read_bytes(),
        load(source.parent, lazy=lazy),
        load(source.parent, lazy=False),
    )
    for one in (model, want):
        changed = one.layers[1].mlp.up_proj.linear
        changed.weight = mx.concatenate([changed.weight[:-1], changed.weight[-1:] + 1])
    ShardedOptimizer(optim.SGD(0.1), model, offload="frozen", offload_dir=tmp_path / "scratch")
    copied = sum(copies_in(tmp_path / "scratch")) / (48 * 64 * 4 if lazy else len(before))
    assert 0.95 < copied < 1.05
    assert default_loss(model, *BATCH)[0].item() == default_loss(want, *BATCH)[0].item()
    assert source.read_bytes() == before


def compiled_steps(model, optimizer, batches, evaluate=True):
    state, losses = [model.state, optimizer.state], []

    @partial(mx.compile, inputs=state, outputs=state)
    def step(*batch):
        (loss, _), gradients = nn.value_and_grad(model, default_loss)(model, *batch)
        optimizer.update(model, gradients)
        return loss

    for batch in batches:
        losses.append(step(*batch))
        mx.eval(state if evaluate else [])
    return [loss.item() for loss in losses]


def test_nothing_of_a_base_on_disk_crosses_the_link(saved, tmp_path, monkeypatch):
    labels, real = [], Collectives.start_gather

    def spy(*args, **keywords):
        labels.append(args[2])
        return real(*args, **keywords)

    monkeypatch.setattr(Collectives, "start_gather", spy)
    for offload in ("none", "frozen"):
        with rehearse(2):
            model = load(saved / "dense")
            optimizer = ShardedOptimizer(
                optim.SGD(0.1), model, offload=offload, offload_dir=tmp_path
            )
            labels.clear()
            compiled_steps(model, optimizer, [BATCH])
        assert any(label.endswith("weight") for label in labels) == (offload == "none")


@pytest.mark.parametrize("shape", ["dense", "quantized"])
def test_an_embedding_reads_only_its_rows_even_if_steps_are_not_evaluated(
    shape, saved, tmp_path, monkeypatch
):
    rng = np.random.default_rng(0)
    batches = [
        (mx.array(rng.integers(0, 448, (2, n))), mx.array([[0, n - 1]] * 2))
        for n in (6, 6, 5, 9, 6)
    ]
    want = compiled_steps(load(saved / shape), optim.SGD(0.5), batches)
    asked, real = [], frozen.Frozen.rows
    monkeypatch.setattr(
        frozen.Frozen, "rows", lambda *args: asked.append(args[2].size) or real(*args)
    )
    model = load(saved / shape)
    optimizer = ShardedOptimizer(optim.SGD(0.5), model, offload="frozen", offload_dir=tmp_path)
    np.testing.assert_allclose(compiled_steps(model, optimizer, batches, False), want, rtol=1e-5)
    assert asked[:: len(asked) // 5] == [10, 10, 8, 16, 10]


def peak_share(folder, kind, **keywords):
    """The peak from wrapping to the end of two steps, as a share of the model's file."""
    gc.collect()
    model = load(folder, kind)
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    optimizer = ShardedOptimizer(
        optim.Adam(1e-3), model, offload_dir=folder / "scratch", **keywords
    )
    compiled_steps(model, optimizer, [BATCH] * 2)
    return (mx.get_peak_memory() - before) / (folder / "model.safetensors").stat().st_size


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    shape = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 48}
    return write_model(tmp_path_factory.mktemp("deep"), **shape)


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "keywords", "least", "most"),
    [
        slow("lora", {}, 1, 1.3),
        ("lora", {"offload": "frozen"}, 0, 0.2),
        slow("lora", {"offload": "frozen", "memory_budget": 180e6}, 0.4, 0.8),
        ("all", {"offload": "all"}, 0, 0.5),
        ("all", {"offload": "all", "memory_budget": 9e9}, 1, 1.5),
        slow("all", {"offload": "all", "stage": 2, "compute_dtype": mx.bfloat16}, 0.5, 1),
    ],
    ids=["in memory", "frozen", "half kept", "all", "all, and kept", "all, and cast"],
)
@pytest.mark.usefixtures("short_rows")
def test_the_peak_is_a_small_part_of_the_model(kind, keywords, least, most, deep):
    assert least < peak_share(deep, kind, **keywords) < most


def test_weights_changed_inside_gathered_are_read_from_then_on(saved, tmp_path):
    model, want = load(saved / "tied"), load(saved / "tied")
    optimizer = ShardedOptimizer(optim.SGD(0.1), model, offload="frozen", offload_dir=tmp_path)
    compiled_steps(model, optimizer, [BATCH])
    compiled_steps(want, plain := optim.SGD(0.1), [BATCH])
    with optimizer.gathered():
        for one in (model, want):
            one.model.embed_tokens.weight = one.model.embed_tokens.weight * 2
    losses = (compiled_steps(*run, [BATCH] * 2) for run in ((model, optimizer), (want, plain)))
    np.testing.assert_allclose(*losses, rtol=1e-5)
    optimizer.unshard()
    assert not list(tmp_path.iterdir())
    np.testing.assert_allclose(*(default_loss(m, *BATCH)[0] for m in (model, want)), rtol=1e-5)


@pytest.mark.parametrize("offload", ["frozen", "all"])
def test_compile_is_off_until_unshard(offload, tmp_path):
    model = models.tuned(models.llama(layers=1), "lora")
    optimizer = ShardedOptimizer(optim.SGD(0.1), model, offload=offload, offload_dir=tmp_path)
    assert not compile_is_on()
    optimizer.unshard()
    assert compile_is_on()


def test_a_step_that_is_compiled_all_the_same_is_refused(saved, tmp_path):
    model = load(saved / "dense")
    optimizer = ShardedOptimizer(optim.SGD(0.1), model, offload="frozen", offload_dir=tmp_path)
    mx.enable_compile()
    with pytest.raises(RuntimeError, match=r"Do not call mx\.enable_compile"):
        compiled_steps(model, optimizer, [BATCH])


def test_a_budget_of_infinity_is_the_whole_machine():
    optimizer = ShardedOptimizer(optim.SGD(0.1), models.Net(), memory_budget=math.inf)
    assert optimizer._sharding.plan.budgets == [machine_memory()]


def test_stage_1_is_refused():
    with pytest.raises(ValueError, match="offload needs stage 2 or 3"):
        ShardedOptimizer(optim.SGD(0.1), models.Net(), stage=1, offload="all")


def test_a_frozen_weight_that_is_changed_again_and_again_takes_its_space_once(tmp_path):
    model, counts = models.tuned(models.llama(layers=2), "lora"), []
    optimizer = ShardedOptimizer(optim.SGD(0.1), model, offload="frozen", offload_dir=tmp_path)
    for _ in range(3):
        with optimizer.gathered():
            model.model.embed_tokens.weight += 1
        counts.append(len(copies_in(tmp_path)))
    assert counts[0] == counts[-1] > 0
