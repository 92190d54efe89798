"""The stock trainer gives the plain optimizer's losses and files."""

import mlx.core as mx
import pytest
from mlx_lm.models.llama import TransformerBlock
from mlx_lm.tuner.trainer import grad_checkpoint, train

from sharded_optim.gather import backward
from sharded_optim.testing import run_ranks
from tests.support import cluster, models
from tests.support.parity import OPTIMIZERS, assert_same_run, trainer_run

PLAIN_CALL = TransformerBlock.__call__


def on_a_second_stream(*args, **keywords):
    """As on a Mac, where compute and transfers have a stream each."""
    with mx.stream(mx.new_stream(mx.cpu)):
        train(*args, **keywords)


# Kind of fine-tuning, optimizer, and the trainer's arguments.
CASES = {
    f"{kind}-{optimizer}": (kind, optimizer, {})
    for kind in ("all", "lora", "qlora", "dora")
    for optimizer in OPTIMIZERS
} | {
    "mixed-untied": ("mixed", "sgd", {}),
    "accumulation": ("all", "sgd", {"grad_accumulation_steps": 3, "iters": 7, "steps_per_save": 4}),
    "checkpoint": ("all", "sgd", {"grad_checkpoint": True}),
    "checkpoint-frozen-base": ("qlora", "sgd", {"grad_checkpoint": True}),
    "checkpoint-patched-earlier": ("mixed", "sgd", {}),
    "lora-dropout": ("lora", "sgd", {}),
    "two-streams": ("mixed", "sgd", {"train": on_a_second_stream, "grad_accumulation_steps": 2}),
}


def one_run(name, stage, folder):
    kind, optimizer, args = CASES[name]
    model = models.llama(tied="untied" not in name)
    models.tuned(model, kind, dropout=0.2 * ("dropout" in name))
    if "earlier" in name and stage:
        mx.eval(mx.distributed.all_sum(mx.array(1)))
        if TransformerBlock.__call__ is PLAIN_CALL:
            grad_checkpoint(model.layers[0])
    if stage < 2 and hasattr(mx.distributed.init(), "backend"):
        # Fake ranks share classes. Give each its own, for the trainer to patch once.
        own = type("Block", (TransformerBlock,), {})
        for layer in model.layers:
            layer.__class__ = own
    return trainer_run(model, OPTIMIZERS[optimizer](), stage, f"{folder}/{name}-{stage}", **args)


def on_a_real_rank(names):
    results = {}
    for name in names:
        runs = []
        for stage in range(4):
            TransformerBlock.__call__ = PLAIN_CALL
            runs.append(one_run(name, stage, "."))
        cases = {f"{name}, stage {stage}": runs[stage] for stage in (1, 2, 3)}
        results |= cluster.verdicts(cases, lambda _, run: assert_same_run(run, runs[0]))  # noqa: B023
    return results


ON_TWO = ["all-sgd", "qlora-adamw", "dora-sgd", "mixed-untied", "checkpoint", "lora-dropout"]
ON_THREE = ["accumulation", "two-streams"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "backend", "names"),
    [
        (2, "ring", ON_TWO),
        (3, "ring", ON_THREE),
        pytest.param(2, "ring", [n for n in CASES if n not in ON_TWO], marks=pytest.mark.slow),
        pytest.param(3, "ring", [n for n in CASES if n not in ON_THREE], marks=pytest.mark.slow),
        pytest.param(3, "mpi", ["checkpoint-frozen-base", "accumulation"], marks=pytest.mark.slow),
    ],
)
def test_real_ranks_equal_reference(ranks, backend, names, tmp_path):
    if backend == "mpi" and not cluster.has_mpi():
        pytest.skip("Open MPI is not installed")
    for results in cluster.launch(
        ranks, on_a_real_rank, tmp_path, names, backend=backend, deadline=550
    ):
        assert len(results) == 3 * len(names)
        assert {name: why for name, why in results.items() if why} == {}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_eight_fake_ranks_equal_reference(name, tmp_path):
    runs = [run_ranks(8, lambda _, s=stage: one_run(name, s, tmp_path)) for stage in range(4)]
    assert len(runs[0][0].files) >= 2
    for sharded in runs[1:]:
        for got, want in zip(sharded, runs[0]):
            assert_same_run(got, want)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_one_rank_equals_reference_with_no_collectives(stage, tmp_path, monkeypatch):
    want = one_run("all-sgd", 0, tmp_path)
    for name in ("all_gather", "sum_scatter", "send", "recv"):
        monkeypatch.delattr(mx.distributed, name)
    assert_same_run(one_run("all-sgd", stage, tmp_path), want)


def test_parity_check_notices_a_gradient_that_is_one_percent_off(tmp_path, monkeypatch):
    want = run_ranks(2, lambda _: one_run("all-sgd", 0, tmp_path))
    add = backward.BackwardPass.add

    def wrong(self, buckets, gradients):
        add(self, buckets, {param: 1.01 * value for param, value in gradients.items()})

    monkeypatch.setattr(backward.BackwardPass, "add", wrong)
    got = run_ranks(2, lambda _: one_run("all-sgd", 3, tmp_path))
    with pytest.raises(AssertionError):
        assert_same_run(got[0], want[0])
