"""What a release has documented keeps working. Add to these lists, and never take from them.

`checkpoint/test_format.py` holds the same promise for what a release has stored.
"""

import importlib.metadata
import inspect
import pkgutil
import runpy
import sys

import mlx.core as mx
import mlx.optimizers as optim
import numpy as np
import pytest

from sharded_lm import plan
from sharded_lm.inputs.options import parse
from sharded_optim import ShardedOptimizer
from tests.support.models import Net

# Each function's parameters, in order.
FUNCTIONS = {
    "sharded_optim:ShardedOptimizer.init": "self parameters",
    "sharded_optim:ShardedOptimizer.update": "self model gradients",
    "sharded_optim:ShardedOptimizer.apply_gradients": "self gradients parameters",
    "sharded_optim:ShardedOptimizer.discard_gradients": "self",
    "sharded_optim:ShardedOptimizer.gathered": "self",
    "sharded_optim:ShardedOptimizer.unshard": "self",
    "sharded_optim:ShardedOptimizer.save_trainable_weights": "self path",
    "sharded_optim:ShardedOptimizer.save_checkpoint": "self folder extra",
    "sharded_optim:ShardedOptimizer.load_checkpoint": "self folder",
    "sharded_optim.testing:run_ranks": "n fn backend timeout",
    "sharded_optim.testing:rehearse": "ranks",
    "sharded_lm:train": "model optimizer train_dataset val_dataset args loss iterate_batches "
    "training_callback resume keep_checkpoints",
}
# Flag, YAML key, a value as written, and as read.
OPTIONS = [
    ("--zero-stage", "zero_stage", "auto", "auto"),
    ("--resume", "resume", None, True),
    ("--keep-checkpoints", "keep_checkpoints", "0", 0),
    ("--master-dtype", "master_dtype", "model", "model"),
    ("--compute-dtype", "compute_dtype", "bf16", "bfloat16"),
    ("--reduce-dtype", "reduce_dtype", "fp32", "float32"),
    ("--max-grad-norm", "max_grad_norm", "0.5", 0.5),
    ("--memory-budget", "memory_budget", "24GiB", 24 * 2**30),
    ("--timeout", "timeout", "30", 30.0),
    ("--units", "units", "a.*,b", ["a.*", "b"]),
]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_keeps_its_parameters(name):
    parameters = list(inspect.signature(pkgutil.resolve_name(name)).parameters.values())
    released = FUNCTIONS[name].split()
    assert [parameter.name for parameter in parameters[: len(released)]] == released
    assert all(later.default is not later.empty for later in parameters[len(released) :])


def test_errors_keep_their_bases():
    assert issubclass(pkgutil.resolve_name("sharded_optim:ClusterError"), RuntimeError)
    assert issubclass(pkgutil.resolve_name("sharded_optim:CheckpointError"), ValueError)


def test_the_optimizer_keeps_its_keywords_and_members():
    keywords = {"stage": 2, "group": mx.distributed.init(), "units": ["blocks.*"]}
    keywords |= {"master_dtype": "model", "compute_dtype": mx.bfloat16, "reduce_dtype": mx.float32}
    keywords |= {"max_grad_norm": 1.0, "memory_budget": 1e9, "timeout": 30}
    made = ShardedOptimizer(optimizer=optim.SGD(0.5), model=Net(), **keywords)
    assert (made.stage, made.step, made.learning_rate) == (2, 0, 0.5)
    assert (made.grad_norm, made.skipped_steps, type(made.state)) == (0, 0, dict)
    with pytest.raises(TypeError, match="unexpected keyword argument 'stages'"):
        ShardedOptimizer(optim.SGD(0.5), Net(), stages=2)


@pytest.mark.parametrize(("flag", "key", "written", "read"), OPTIONS)
@pytest.mark.parametrize("reader", [parse, plan.parse])
def test_option_keeps_its_flag_and_key(reader, flag, key, written, read, tmp_path):
    (tmp_path / "run.yaml").write_text(f"{key}: {written or 'true'}")
    assert getattr(reader(["-c", str(tmp_path / "run.yaml")]), key) == read
    assert getattr(reader([flag, written] if written else [flag]), key) == read


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("sharded_lm.lora", ["--config"]),
        ("sharded_lm.plan", ["--ranks", "--memory", "--json"]),
        ("sharded_optim.doctor", ["--timeout"]),
    ],
)
def test_command_runs_as_a_script_and_as_a_module(command, flags, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [command, "--help"])
    (script,) = importlib.metadata.entry_points(group="console_scripts", name=command)
    for start in (script.load(), lambda: runpy.run_module(command, run_name="__main__")):
        with pytest.raises(SystemExit, match="0"):
            start()
        assert set(flags) <= set(capsys.readouterr().out.split())


def test_the_keywords_show_in_the_signature_and_take_any_string_type():
    parameters = inspect.signature(ShardedOptimizer).parameters
    assert (parameters["stage"].default, parameters["timeout"].default) == (3, 600)
    assert ShardedOptimizer(optim.SGD(0.5), Net(), stage=np.str_("auto")).stage == 1
