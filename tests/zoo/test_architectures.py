"""Every architecture of mlx-lm trains at stage 3 as it does with the plain optimizer.

The whole table: `pytest tests/zoo -m "slow or not slow"`.
"""

import pkgutil

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import mlx_lm.models
import numpy as np
import pytest
from mlx_lm.tuner.trainer import default_loss, grad_checkpoint

from sharded_optim.gather.functional.effects import Effects
from sharded_optim.testing import run_ranks
from tests.support import cluster, models
from tests.support.parity import assert_same_run, loop_run, trainer_run
from tests.support.release import released_share
from tests.zoo.configs import CONFIGS, NO_LORA, UNTRAINABLE, VOCAB_SIZE, build

# The default run's architectures, each with its own way of reaching a weight.
KINDS = {
    "llama": "a head tied through as_linear",
    "kimi_k3": "arrays derived from weights are cached on modules",
    "talkie": "the head is a raw array on the root",
    "nanbeige": "blocks run twice",
    "dbrx": "experts that no token chose are not called",
}
EAGER_ONLY = {"dbrx"}
TRAINABLE = [name for name in CONFIGS if name not in UNTRAINABLE or name in EAGER_ONLY]
if mx.default_device() == mx.gpu:
    # mlx-lm itself cannot train it there. A test below confirms that.
    TRAINABLE.remove("rwkv7")


def batch(step, rank):
    """Rank 1's batch is long enough for a mixture of experts to sort it. Rank 0's is not."""
    length = (19, 35)[rank]
    tokens = np.random.default_rng([step, rank]).integers(1, VOCAB_SIZE, (1, length))
    return mx.array(tokens), mx.array([[0, length]])


def loss(model, *batch):
    return default_loss(model, *batch)[0]


def tuned(name, kind):
    model = models.tuned(build(name), kind)
    model.train()
    return model


def checkpoint_blocks(model):
    """mlx-lm patches a class for good, so give this model's blocks one of their own."""
    kind = type(model.layers[0])
    own = type(kind.__name__, (kind,), {})
    for layer in model.layers:
        if type(layer) is kind:
            object.__setattr__(layer, "__class__", own)
    grad_checkpoint(model.layers[0])


def train(name, kind, stage, checkpointed=False):
    def on_rank(_):
        model, pending = tuned(name, kind), [checkpoint_blocks] * checkpointed

        def batches(step, rank):
            while pending:  # After the optimizer is wrapped, as in the trainer.
                pending.pop()(model)
            return batch(step, rank)

        steps = 1 if checkpointed else 2
        return loop_run(model, optim.SGD(0.1), stage, steps=steps, loss=loss, batch=batches)

    return run_ranks(2, on_rank)


def assert_equals_reference(name, kind, checkpointed=False):
    # The reference is checkpointed too: that loses afm7's gradient through its shared keys.
    want = train(name, kind, 0, checkpointed)
    for got, reference in zip(train(name, kind, 3, checkpointed), want):
        assert_same_run(got, reference)


def released(name, kind):
    tokens = mx.array([[1, 2, 3]]), mx.array([[0, 3]])
    return released_share(lambda: tuned(name, kind), lambda model: loss(model, *tokens))


@pytest.mark.parametrize(
    "name", [n if n in KINDS else pytest.param(n, marks=pytest.mark.slow) for n in TRAINABLE]
)
def test_architecture_equals_reference(name, record_property):
    results = ["works"]
    for kind, label in [("all", "full"), ("lora", "LoRA")]:
        if kind == "lora" and name in NO_LORA:
            with pytest.raises(AttributeError, match="weight"):
                train(name, kind, 0)
            results.append(f"LoRA fails in mlx-lm itself: {NO_LORA[name]}")
            continue
        assert_equals_reference(name, kind)
        if (share := released(name, kind)) <= 0.7:
            results.append(f"{label} releases {max(0, share):.0%}")
    assert_equals_reference(name, "all", checkpointed=True)
    if name in EAGER_ONLY:
        results.append("uncompiled only, as in mlx-lm itself")
    record_property("compatibility", ["Architectures", name, "; ".join(results)])


@pytest.mark.slow
@pytest.mark.skipif(mx.metal.is_available(), reason="Some of these train on Metal")
@pytest.mark.parametrize("name", sorted(UNTRAINABLE.keys() - EAGER_ONLY))
def test_architecture_left_out_fails_with_the_plain_optimizer(name, record_property):
    with pytest.raises((RuntimeError, ValueError, AttributeError, SystemExit)):
        loop_run(tuned(name, "all"), optim.SGD(0.1), 0, steps=1, loss=loss, batch=batch)
    result = f"not tested, as mlx-lm itself cannot train it on a CPU: {UNTRAINABLE[name]}"
    record_property("compatibility", ["Architectures", name, result])


@pytest.mark.slow
@pytest.mark.skipif(mx.default_device() != mx.gpu, reason="On a CPU it trains")
def test_rwkv7_fails_on_metal_with_the_plain_optimizer():
    with pytest.raises(ValueError, match="Not implemented for CustomKernel"):
        loop_run(tuned("rwkv7", "all"), optim.SGD(0.1), 0, steps=1, loss=loss, batch=batch)


@pytest.mark.slow
def test_table_lists_every_architecture():
    folder = mlx_lm.models.__path__[0]
    names = [module.name for module in pkgutil.iter_modules([folder])]
    with_model = set()
    for name in names:
        with open(f"{folder}/{name}.py") as file:
            source = file.read()
        if "\nclass Model(" in source:
            with_model.add(name)
    assert len(with_model) > 100
    assert with_model <= CONFIGS.keys()


@pytest.mark.parametrize("kind", ["all", "lora"])
def test_blocks_are_released_and_the_measure_notices_when_not(kind, monkeypatch):
    # The head, which backward needs at once, and the adapters are each a tenth of this model.
    assert released("llama", kind) > {"all": 0.85, "lora": 0.75}[kind]
    monkeypatch.setattr(Effects, "found", lambda _: "no layer can be replayed")
    assert released("llama", kind) < 0.2


# Wide, because MLX never copies out of a piece under 16 kB, and deep, so that the head is small.
WIDE = {"hidden_size": 256, "num_hidden_layers": 8}
FAMILIES = {
    "deepseek_v3": WIDE,
    "mamba2": WIDE | {"intermediate_size": 256, "num_heads": 32},
    "nemotron_h": WIDE | {"hybrid_override_pattern": list("M*-EM*-E"), "mamba_num_heads": 32},
    "llama": WIDE | {"intermediate_size": 512, "head_dim": 64},
}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, "all") for name in FAMILIES),
        *((name, "lora") for name in FAMILIES),
        ("llama", "dora"),
        ("llama", "qdora"),
    ],
)
@pytest.mark.usefixtures("short_rows")
def test_weights_that_a_parent_reads_do_not_hold_their_blocks(name, kind):
    tokens = mx.array([[1, 2, 3]]), mx.array([[0, 3]])

    def make():
        return models.tuned(build(name, **FAMILIES[name]), kind).train()

    assert released_share(make, lambda model: loss(model, *tokens)) > 0.8


def test_assigning_a_weight_does_not_keep_its_block():
    assert released("gemma3n", "all") > 0.85


def compare_on_a_real_rank(cases):
    def check(name, kind):
        # Every batch has one row that is padded to 33 tokens and one that is padded to 65.
        rows = [([1 + (7 * i + j) % 60 for j in range(n)], 0) for i, n in enumerate([20, 40])]
        args = {"data": rows, "iters": 2, "steps_per_eval": 9}
        want, got = (
            trainer_run(tuned(name, kind), optim.SGD(0.1), stage, f"{name}-{stage}", **args)
            for stage in (0, 3)
        )
        assert_same_run(got, want)

    return cluster.verdicts(cases, check) | cluster.verdicts({"dbrx": "all"}, skip_experts)


def skip_experts(name, kind):
    def one_token(step, rank):
        return mx.array([[1 + step + 9 * rank, 5]]), mx.array([[0, 2]])

    model = tuned(name, kind)
    gradients = nn.value_and_grad(model, loss)(model, *one_token(0, mx.distributed.init().rank()))
    experts = [
        e for block in gradients[1]["transformer"]["blocks"] for e in block["ffn"]["experts"]
    ]
    used = mx.stack([mx.any(expert["w1"]["weight"]) for expert in experts]).astype(mx.int32)
    assert 1 in mx.distributed.all_sum(used).tolist(), "the ranks chose the same experts"
    want, got = (
        loop_run(tuned(name, kind), optim.SGD(0.1), stage, loss=loss, batch=one_token)
        for stage in (0, 3)
    )
    assert_same_run(got, want)


@pytest.mark.slow
@pytest.mark.parametrize(
    "cases",
    [
        pytest.param({"mixtral": "all", "mamba": "lora"}, id="sorting-and-scan"),
        pytest.param(
            {"gemma3n": "all", "kimi_k3": "all", "stablelm": "all", "talkie": "all"},
            id="odd-reads",
        ),
        pytest.param(
            {"nanbeige": "all", "iquestloopcoder": "lora", "gpt_oss": "lora", "mamba": "all"},
            id="odd-calls",
        ),
    ],
)
def test_compiled_ranks_whose_graphs_differ_equal_reference(cases, tmp_path):
    for verdicts in cluster.launch(2, compare_on_a_real_rank, tmp_path, cases, deadline=550):
        assert verdicts == dict.fromkeys([*cases, "dbrx"])
