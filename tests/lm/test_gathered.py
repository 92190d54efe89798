"""Inside `gathered()` and after `unshard()` the model is plain, and mlx-lm's tools work on it."""

import contextlib
import copy

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map, tree_unflatten
from mlx_lm import generate, load
from mlx_lm.generate import generate_step
from mlx_lm.tuner.trainer import evaluate

from sharded_optim import ClusterError
from sharded_optim.testing import run_ranks
from tests.support import cluster, models
from tests.support.models import Net, net_batch, net_loss
from tests.support.parity import Run, assert_same_run, whole_weights, wrap
from tests.support.tiny_model import write_model


class Training:
    """A loop that can be paused. Stage 0 is the plain optimizer."""

    def __init__(self, model, stage, loss=net_loss, batch=net_batch, compiled=False):
        self.model, self.stage, self.batch = model, stage, batch
        self.start, self.losses = models.weights_of(model), []
        self.optimizer = optimizer = wrap(optim.SGD(0.05, momentum=0.9), model, stage)
        self.state = [model.state, optimizer.state]

        def step(*batch):
            value, gradients = nn.value_and_grad(model, loss)(model, *batch)
            optimizer.update(model, nn.average_gradients(gradients))
            return value

        self.step = mx.compile(step, inputs=self.state, outputs=self.state) if compiled else step

    def run(self, steps=2):
        for _ in range(steps):
            value = self.step(*self.batch(len(self.losses), mx.distributed.init().rank()))
            mx.eval(value, self.state)
            self.losses.append(value.item())
        return self

    def gathered(self):
        return self.optimizer.gathered() if self.stage else contextlib.nullcontext()

    def result(self):
        return Run(self.start, whole_weights(self.model, self.optimizer), self.losses)


def language(model, stage, **keywords):
    def batch(step, rank):
        return (mx.array(np.random.default_rng([step, rank]).integers(1, 64, (1, 6))),)

    def loss(model, tokens):
        return nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:], reduction="mean")

    return Training(model, stage, loss, batch, **keywords)


def fuse(model):
    fused = [(name, m.fuse()) for name, m in model.named_modules() if hasattr(m, "fuse")]
    model.update_modules(tree_unflatten(fused))
    return model


def use(model, tokenizer):
    """Generate, for longer on each rank than on the one before; evaluate; fuse a copy."""
    rank = mx.distributed.init().rank()
    text = generate(model, tokenizer, "The", max_tokens=2 + 3 * rank)
    loss = evaluate(model, models.rows(4, longest=20), batch_size=2, num_batches=-1)
    logits = fuse(copy.deepcopy(model))(mx.array([[1, 2, 3]]))
    model.train()
    return text, loss, models.as_numpy(logits)


def use_while_training(folder, kind, stage):
    model, tokenizer = load(str(folder))
    mx.random.seed(0)
    training = language(models.tuned(model, kind), stage, compiled=True).run()
    with training.gathered():
        during = use(model, tokenizer)
    result = training.run().result()
    if stage:
        training.optimizer.unshard()
    return result, during, use(model, tokenizer)


def compare_uses(folder, kind, stage):
    got, want = use_while_training(folder, kind, stage), use_while_training(folder, kind, 0)
    assert_same_run(got[0], want[0])
    for (text, *numbers), (wanted_text, *wanted) in zip(got[1:], want[1:]):
        assert text == wanted_text != ""
        for value, reference in zip(numbers, wanted):
            np.testing.assert_allclose(value, reference, atol=1e-4)


CHANGES = {
    "load": lambda model: model.load_weights(tree_flatten(Net(seed=1).parameters())),
    "scale": lambda model: model.update(tree_map(lambda w: 0.5 * w, model.parameters())),
    "one row in place": lambda model: model.head.__setitem__(1, 0.25),
}


def change_while_training(change, stage, compiled=False):
    training = Training(Net(), stage, compiled=compiled).run()
    with training.gathered():
        CHANGES[change](training.model)
    return training.run().result()


def compare_on_a_real_rank(folder):
    cases = {f"{kind}, stage {stage}": (kind, stage) for kind, stage in [("all", 3), ("qlora", 3)]}
    results = cluster.verdicts(cases, lambda _, case: compare_uses(folder, *case))

    def check(_, stage):
        assert_same_run(*(change_while_training("load", s, compiled=True) for s in (stage, 0)))

    return results | cluster.verdicts({f"load, stage {s}": s for s in (1, 2, 3)}, check)


@pytest.mark.slow
def test_compiled_training_goes_on_after_generating_evaluating_fusing_and_loading(tmp_path):
    folder = write_model(tmp_path / "model", num_hidden_layers=2)
    for verdicts in cluster.launch(2, compare_on_a_real_rank, tmp_path, folder, deadline=550):
        assert list(verdicts.values()) == [None] * 5, verdicts


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights_reach_the_masters(change, stage):
    want, got = (run_ranks(2, lambda _, s=s: change_while_training(change, s)) for s in (0, stage))
    assert_same_run(got[1], want[1])


def test_changed_frozen_weights_are_kept():
    def run(stage):
        training = language(models.tuned(models.llama(layers=1), "lora"), stage).run()
        with training.gathered():
            training.model.model.embed_tokens.weight *= 2
        return training.run().result()

    want, got = (run_ranks(2, lambda _, s=stage: run(s))[0] for stage in (0, 3))
    assert_same_run(got, want)


@pytest.mark.parametrize("stage", [1, 3])
def test_masters_keep_their_precision_unless_the_weight_is_changed(stage):
    def run(pause):
        model = Net()
        model.set_dtype(mx.bfloat16)
        training = Training(model, stage)
        training.optimizer.learning_rate = 1e-3
        for _ in range(6):
            training.run(1)
            if pause:
                with training.gathered():
                    model.load_weights(tree_flatten(model.parameters()))
        return training.result()

    assert_same_run(run(True), run(False), tolerance=0)


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_fusing_in_place_is_undone_so_that_training_goes_on(kind):
    def run(stage):
        training = language(models.tuned(models.llama(layers=1), kind), stage).run()
        if stage:
            with training.gathered():
                tokens = mx.array([[1, 2, 3]])
                before = training.model(tokens)
                assert mx.allclose(fuse(training.model)(tokens), before, atol=1e-4)
        return training.run().result()

    with pytest.warns(RuntimeWarning, match="originals are back"):
        want, got = (run_ranks(2, lambda _, s=stage: run(s))[0] for stage in (0, 3))
    assert_same_run(got, want)


@pytest.mark.parametrize("failing", [(0, 1), (1,)], ids=["all ranks", "one rank"])
def test_exception_inside_reaches_every_rank_and_training_goes_on(failing):
    def run(group):
        training = Training(Net(), 3).run()
        expected = LookupError if group.rank() in failing else ClusterError
        with pytest.raises(expected, match="no such prompt"), training.gathered():
            if group.rank() in failing:
                raise LookupError("no such prompt")
        assert mx.all(mx.isnan(training.model.parameters()["head"]))
        return training.run().result()

    want = run_ranks(2, lambda _: Training(Net(), 0).run(4).result())
    assert_same_run(run_ranks(2, run)[0], want[0])


def test_weight_given_another_shape_is_put_back_and_reported():
    training = Training(Net(), 3).run()
    with pytest.raises(ValueError, match="head was given another shape"), training.gathered():
        training.model.head = mx.zeros((2, 2))
    assert_same_run(training.run().result(), Training(Net(), 0).run(4).result())


def test_updates_are_refused_inside_gathered_and_after_unshard():
    training = Training(Net(), 3).run()
    with training.gathered(), pytest.raises(RuntimeError, match=r"inside gathered\(\)"):
        training.run()
    training.optimizer.unshard()
    with pytest.raises(RuntimeError, match=r"cannot follow unshard\(\)"):
        training.run()
    assert Training(training.model, 3).run().losses[0] < training.losses[0]


@pytest.mark.slow
def test_generating_unequal_lengths_outside_gathered_names_the_fix(tmp_path):
    for message in cluster.launch(2, generate_unequally, tmp_path, deadline=300):
        assert "gathered()" in message


def generate_unequally():
    training, rank = language(models.llama(layers=1), 3), mx.distributed.init().rank()
    with pytest.raises(ClusterError) as error:
        list(generate_step(mx.array([1, 2]), training.model, max_tokens=2 + rank))
        training.run()
    return str(error.value)
