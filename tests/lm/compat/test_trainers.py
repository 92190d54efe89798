"""Real trainers, unmodified, give the plain optimizer's losses and files, or are refused early."""

import copy
import gc
import pickle
import warnings
from importlib import metadata
from pathlib import Path
from unittest import mock

import mlx.core as mx
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm import load
from mlx_lm.tuner import trainer

import sharded_lm
from sharded_optim import ShardedOptimizer
from sharded_optim.testing import run_ranks
from tests.support import cluster, models
from tests.support.loops import assert_equal_on_fake_ranks
from tests.support.packages import installed
from tests.support.parity import (
    Losses,
    Run,
    assert_same_run,
    assert_same_weights,
    read_files,
    trainer_run,
    whole_weights,
    wrap,
)
from tests.test_recipes import RECIPES
from tests.zoo.folders import write_zoo_model

LORA, VLM = "5.10.2", "0.8.6"
# With all that their trainers import and mlx-lm does not bring.
OTHERS = (
    f"mlx-lm-lora=={LORA}",
    f"mlx-vlm=={VLM}",
    "certifi",
    "charset-normalizer",
    "idna",
    "pillow",
    "requests",
    "urllib3",
)
SAME_ROWS = (
    "but it gives every rank the same rows, so an update sees only one rank's share of the batch, "
    "with or without sharding. Stages 2 and 3 warn of that"
)
WORKS = "works, its own saves included"
ROWS = models.rows(longest=30)


def sgd():
    return optim.SGD(0.05, momentum=0.9)


def tiny(kind="all", **keywords):
    return models.tuned(models.llama(layers=1), kind, **keywords)


def stock_run(stage, folder, kind="all", **keywords):
    keywords = {"iters": 3, "data": ROWS} | keywords
    return trainer_run(tiny(kind), sgd(), stage, f"{folder}/{kind}{stage}", **keywords)


def compare(runs, cases):
    """On a rank: for each (name, stage), None or how `runs[name](stage)` differs from stage 0."""
    wanted = {name: run(0) for name, run in runs.items()}
    saves = mx.distributed.init().rank() == 0
    assert not saves or all(len(run.files) >= 2 for run in wanted.values())
    cases = {f"{name}, stage {stage}": (name, stage) for name, stage in cases}
    return cluster.verdicts(cases, lambda _, c: assert_same_run(runs[c[0]](c[1]), wanted[c[0]]))


def mlx_lm_on_a_real_rank():
    runs = {
        "train": lambda stage: stock_run(stage, "bare"),
        "sharded_lm.train": lambda stage: stock_run(stage, "ours", train=sharded_lm.train),
    }
    return compare(runs, [*(("train", stage) for stage in (1, 2, 3)), ("sharded_lm.train", 3)])


@pytest.mark.long
def test_release_of_mlx_lm_equals_reference(tmp_path, record_property):
    version = metadata.version("mlx-lm")
    for results in cluster.launch(2, mlx_lm_on_a_real_rank, tmp_path, deadline=500):
        assert list(results.values()) == [None] * 4, results
    record_property("compatibility", ["Trainers", f"mlx-lm {version}", WORKS])


def other_run(train, stage, kind="all", **options):
    """`train(model, optimizer, callback, **args)` adapts one package's trainer."""
    model, losses = tiny(kind), Losses()
    folder = Path(f"{train.__name__}-{kind}{stage}")
    folder.mkdir(exist_ok=True)
    start, optimizer = models.weights_of(model), wrap(sgd(), model, stage)
    args = {"batch_size": 2, "iters": 5, "val_batches": 1, "gradient_accumulation_steps": 2}
    args |= {"steps_per_report": 1, "steps_per_eval": 9, "steps_per_save": 3}
    np.random.seed(0)
    train(model, optimizer, losses, adapter_file=f"{folder}/adapters.safetensors", **args | options)
    return Run(start, whole_weights(model, optimizer), losses.values, read_files(folder))


def sft(model, optimizer, callback, **args):
    from mlx_lm_lora.trainer.sft_trainer import SFTTrainingArgs, train_sft

    train_sft(model, optimizer, ROWS, ROWS[:4], SFTTrainingArgs(**args), training_callback=callback)


def dpo(model, optimizer, callback, **args):
    from mlx_lm_lora.trainer.dpo_trainer import DPOTrainingArgs, train_dpo

    rng, args = np.random.default_rng(0), DPOTrainingArgs(**args)
    pairs = [dict(zip(("chosen", "rejected"), rng.integers(1, 64, (2, 9)))) for _ in range(8)]
    train_dpo(model, tiny(), optimizer, pairs, pairs[:2], args, training_callback=callback)


def orpo(model, optimizer, callback, **args):
    from mlx_lm_lora.trainer.orpo_trainer import ORPOTrainingArgs, train_orpo

    train_orpo(model, optimizer, [], args=ORPOTrainingArgs(**args))


def vlm(model, optimizer, callback, **args):
    from mlx_vlm.trainer import CoreTrainingArgs, TrainingTask
    from mlx_vlm.trainer.common.engine import train

    def batches(dataset, train=False, seed=None):
        return trainer.iterate_batches(dataset, 2, 64, loop=train, comm_group=mx.distributed.init())

    task = TrainingTask(lambda model, batch: trainer.default_loss(model, *batch), batches)
    args = CoreTrainingArgs(grad_clip=0.1, **args)
    train(model, optimizer, ROWS, ROWS[:4], args, task, training_callback=callback)


def others_on_a_real_rank():
    def refusal(train, stage, **options):
        with pytest.raises((RuntimeError, ValueError)) as caught:
            other_run(train, stage, **options)
        return str(caught.value)

    runs = {train.__name__: lambda s, t=train: other_run(t, s) for train in (sft, dpo, vlm)}
    # mlx-lm-lora asks for a figure that only Metal has.
    info = mock.patch.object(mx, "device_info", lambda: {"max_recommended_working_set_size": 0})
    with info, mock.patch.object(mx, "set_wired_limit"):
        return compare(runs, [(name, stage) for name in runs for stage in (1, 2, 3)]) | {
            "orpo": refusal(orpo, 3),
            "seq_step_size": refusal(dpo, 2, seq_step_size=4),
            "qat_enable": refusal(sft, 3, qat_enable=True),
        }


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("others"), {"PYTHONPATH": installed(*OTHERS)}
    return cluster.launch(2, others_on_a_real_rank, folder, env=env, deadline=500)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "title"),
    [
        ("sft", f"mlx-lm-lora {LORA}, SFT"),
        ("dpo", f"mlx-lm-lora {LORA}, DPO"),
        ("vlm", f"mlx-vlm {VLM}, its training engine with a text model"),
    ],
)
def test_other_package_equals_reference(name, title, others, record_property):
    for results in others:
        assert [results[f"{name}, stage {stage}"] for stage in (1, 2, 3)] == [None] * 3
    result = f"{WORKS}; {SAME_ROWS}" if name == "dpo" else WORKS
    record_property("compatibility", ["Trainers", title, result])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "title", "cause"),
    [
        ("orpo", "ORPO", "train_orpo saves the model in a way that sharded-optim cannot serve"),
        ("seq_step_size", "seq_step_size", "With seq_step_size"),
        ("qat_enable", "qat_enable", "With qat_enable"),
    ],
)
def test_what_cannot_be_served_is_refused_on_every_rank(
    name, title, cause, others, record_property
):
    for results in others:
        assert cause in results[name]
        assert "stage=1" in results[name]
    result = "refused at the start if trainable weights are sharded; use stage 1"
    record_property("compatibility", ["Trainers", f"mlx-lm-lora {LORA}, {title}", result])


def grpo_on_a_real_rank():
    from mlx_lm_lora.trainer.grpo_trainer import GRPOTrainingArgs, train_grpo

    write_zoo_model(Path("base"), "llama")
    prompts = [([3 + n, 9, 20 + n], [], "", "") for n in range(4)]

    def odd_words(completions, **_):
        return [sum(int(word[1:]) % 2 for word in text.split()) for text in completions]

    def run(name):
        def base():
            return load("base", lazy=True)

        mx.random.seed(0)
        model, tokenizer = base()
        # With so many stop tokens, the answers have unlike lengths.
        tokenizer.eos_token_ids.update(range(10))
        start = models.weights_of(models.tuned(model, "lora"))
        args = {"batch_size": 2, "iters": 3, "group_size": 3, "max_completion_length": 8}
        args = GRPOTrainingArgs(adapter_file=f"{name}.safetensors", **args)
        np.random.seed(0)
        mx.random.seed(mx.distributed.init().rank())
        if name == "plain":
            given = model, base()[0], tokenizer, optim.SGD(0.1), prompts
            train_grpo(*given, reward_funcs=[odd_words], args=args)
        else:
            names = {"model": model, "load_teacher": lambda: base()[0], "optim": optim}
            exec(RECIPES["GRPO"], names := names | {"ShardedOptimizer": ShardedOptimizer})
            names["grpo"](tokenizer, prompts, [odd_words], args)
        return {key: np.array(value) for key, value in mx.load(args.adapter_file).items()}, start

    assert_same_weights(run("recipe")[0], *run("plain"))


@pytest.mark.slow
def test_the_recipe_for_grpo_saves_the_plain_optimizers_adapters(tmp_path, record_property):
    env = {"PYTHONPATH": installed(*OTHERS)}
    cluster.launch(2, grpo_on_a_real_rank, tmp_path, env=env, deadline=500)
    result = "works with adapters, by [the recipe](recipes.md#grpo)"
    record_property("compatibility", ["Trainers", f"mlx-lm-lora {LORA}, GRPO", result])


def unknown_trainer(model, optimizer, args):
    state = [model.state, optimizer.state]
    for it in range(1, args.iters + 1):
        mx.eval(state)
        if it % args.steps_per_save == 0:
            weights = dict(tree_flatten(model.trainable_parameters()))
            mx.save_safetensors(str(args.adapter_file), weights)


@pytest.mark.parametrize(
    ("kind", "stage"), [("all", 1), ("all", 2), ("all", 3), ("lora", 2), ("lora", 3)]
)
def test_unknown_trainer_is_refused_unless_its_files_are_right(kind, stage, tmp_path):
    model, path = tiny(kind), tmp_path / "adapters.safetensors"
    want, optimizer = models.weights_of(model), ShardedOptimizer(sgd(), model, stage=stage)
    args = trainer.TrainingArgs(iters=1, steps_per_save=1, adapter_file=path)
    if kind == "all" and stage > 1:
        with pytest.raises(RuntimeError, match=r"unknown_trainer saves.*save_trainable_weights"):
            unknown_trainer(model, optimizer, args)
        assert not path.exists()
    else:
        unknown_trainer(model, optimizer, args)
        np.testing.assert_equal(read_files(tmp_path)[path.name][1], want)


def test_script_that_only_passes_the_save_options_on_is_not_refused():
    def script(optimizer, options):
        mx.eval(optimizer.state)
        return {"steps_per_save": options.steps_per_save, "adapter_file": options.adapter_file}

    with warnings.catch_warnings(action="error"):
        assert script(ShardedOptimizer(sgd(), tiny()), trainer.TrainingArgs())


def test_file_of_placeholders_is_warned_of_and_never_passes_for_weights(tmp_path):
    def script(model, optimizer, path):
        mx.eval(optimizer.state)
        mx.save_safetensors(path, dict(tree_flatten(model.trainable_parameters())))

    model, path = tiny(), str(tmp_path / "tokens.safetensors")
    optimizer = ShardedOptimizer(sgd(), model)
    with pytest.warns(RuntimeWarning, match="script seems to save.*placeholders and not weights"):
        script(model, optimizer, path)
    assert all(mx.all(mx.isnan(array)).item() for array in mx.load(path).values())
    with pytest.raises(ValueError, match="shape"):
        tiny().load_weights(path)
    with pytest.raises(ValueError):
        mx.eval(tiny().load_weights(path, strict=False)(mx.array([[1, 2]])))


@pytest.mark.slow
def test_copy_made_for_a_save_is_freed_before_the_next_step(tmp_path):
    class Memory(Losses):
        def on_train_loss_report(self, _):
            gc.collect()
            self.values.append(mx.get_active_memory())

    model, memory = models.llama(layers=1, vocab=4096), Memory()
    size = sum(weight.nbytes for weight in models.weights_of(model).values())
    # In a narrower dtype than the masters', the copy cannot share their buffers.
    model.set_dtype(mx.bfloat16)
    args = {"iters": 5, "steps_per_save": 3, "steps_per_report": 1, "max_seq_length": 4}
    args = trainer.TrainingArgs(batch_size=1, adapter_file=tmp_path / "a.safetensors", **args)
    trainer.train(model, ShardedOptimizer(sgd(), model), ROWS, None, args, training_callback=memory)
    assert len(read_files(tmp_path)) == 2
    assert max(memory.values[3:]) - memory.values[2] < size / 2 / 10


def running_out_after(count):
    def batches(**options):
        return (batch for _, batch in zip(range(count), trainer.iterate_batches(**options)))

    def train(*args, **keywords):
        trainer.train(*args, iterate_batches=batches, **keywords)

    return train


def test_batches_that_run_out_just_after_a_save_give_the_right_files(tmp_path):
    train = running_out_after(2)
    assert_equal_on_fake_ranks(lambda s: stock_run(s, tmp_path, train=train, iters=9), stages=[3])


def test_batches_that_run_out_between_saves_give_an_error_and_no_wrong_file(tmp_path):
    def train(*args, **keywords):
        if mx.distributed.init().rank() > 0:
            return running_out_after(3)(*args, **keywords)
        with pytest.raises(RuntimeError, match=r"batches ran out.*sharded_lm\.train"):
            running_out_after(3)(*args, **keywords)

    want = run_ranks(2, lambda _: stock_run(0, tmp_path, train=running_out_after(3), iters=9))[0]
    got = run_ranks(2, lambda _: stock_run(3, tmp_path, train=train, iters=9))[0]
    assert_same_weights(got.weights, want.weights, want.start)
    last_save = want.files["0000002_adapters.safetensors"][1]
    assert_same_weights(got.files["adapters.safetensors"][1], last_save, want.start)


def test_second_call_of_train_starts_with_no_gradients_and_saves_again(tmp_path):
    def twice(model, optimizer, data, valid, args, **keywords):
        for _ in range(2):  # Each ends half way through an accumulation.
            trainer.train(model, optimizer, data, None, args, **keywords)
        assert type(pickle.loads(pickle.dumps(copy.deepcopy(args))).steps_per_save) is int

    def run(stage):
        return stock_run(stage, tmp_path, train=twice, grad_accumulation_steps=2)

    assert_equal_on_fake_ranks(run, stages=[2, 3])
    assert_same_run(*(stock_run(s, tmp_path / "one", train=twice) for s in (3, 0)))


@pytest.mark.parametrize(
    ("dropout", "checkpoint", "count"), [(0.1, True, 1), (0.0, True, 0), (0.1, False, 0)]
)
def test_dropout_under_grad_checkpoint_is_warned_of(dropout, checkpoint, count, tmp_path, recwarn):
    model = tiny("lora", dropout=dropout)
    trainer_run(model, sgd(), 3, tmp_path, data=ROWS, iters=1, grad_checkpoint=checkpoint)
    assert sum("new dropout mask" in str(warning.message) for warning in recwarn) == count
