"""What a release has documented keeps working. Add to these lists, and never take from them.

`checkpoint/test_format.py` and `checkpoint/test_releases.py` hold that promise for stored files.
"""

import importlib.metadata
import inspect
import json
import pkgutil
import runpy
import sys
from pathlib import Path

import mlx.core as mx
import mlx.optimizers as optim
import numpy as np
import pytest

from sharded_lm import lora, plan
from sharded_lm.inputs.options import parse
from sharded_optim import ShardedOptimizer, shard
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
    "training_callback resume keep_checkpoints keep_best row_shares",
    "sharded_lm:loss": "model batch lengths",
    "sharded_optim:shard": "model group",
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
    ("--lean-state", "lean_state", None, True),
    ("--offload", "offload", "frozen", "frozen"),
    ("--offload", "offload", "all", "all"),
    ("--offload-dir", "offload_dir", "scratch", "scratch"),
    ("--shares", "shares", "1:3", [1, 3]),
    ("--shares", "shares", "16GB,64GB", [16e9, 64e9]),
    ("--trainable", "trainable", "lm_head", ["lm_head"]),
    ("--row-shares", "row_shares", "3,1", [3, 1]),
    ("--epochs", "epochs", "1.5", 1.5),
    ("--keep-best", "keep_best", None, True),
    ("--train-on", "train_on", "replies", "replies"),
]
# The keys of the plan's JSON, by their place in it.
PLAN = {
    (): "model ranks memory_bytes micro_batch tokens notes memory_by_rank stages advice "
    "longest_row disk",
    ("stages",): "0 2 3",
    ("stages", "3"): "weights_bytes masters_bytes optimizer_state_bytes gradients_bytes "
    "gathered_bytes activations_bytes logits_bytes attention_bytes peak_bytes fits bytes_sent "
    "seconds",
    ("advice",): "zero_stage ranks grad_checkpoint batch_size grad_accumulation_steps master_dtype "
    "lean_state offload shares peak_bytes bytes_sent kept_units peak_by_rank memory_by_rank "
    "stock_peak_bytes",
    ("disk",): "space_bytes read_bytes written_bytes updates run_written_bytes read_rate "
    "write_rate seconds",
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_keeps_its_parameters(name):
    parameters = list(inspect.signature(pkgutil.resolve_name(name)).parameters.values())
    released = FUNCTIONS[name].split()
    assert [parameter.name for parameter in parameters[: len(released)]] == released
    for later in parameters[len(released) :]:
        assert later.default is not later.empty or later.kind is later.VAR_KEYWORD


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


def test_the_optimizer_and_shard_keep_the_second_releases_keywords(tmp_path):
    both = {"offload": "frozen", "offload_dir": tmp_path, "shares": [1]}
    model = Net()
    model.blocks[0].freeze()
    made = ShardedOptimizer(optim.AdamW(0.5, weight_decay=0.25), model, lean_state=True, **both)
    assert (made.stage, made.weight_decay) == (3, 0.25)
    both |= {"group": mx.distributed.init(), "units": ["blocks.*"], "compute_dtype": mx.bfloat16}
    model = Net()
    assert shard(model, memory_budget=1e9, timeout=30, **both) is model


def test_the_plan_keeps_its_keys(capsys, monkeypatch):
    monkeypatch.chdir(Path(__file__).parent / "fixtures/releases/inputs")
    flags = "-c lora.yaml --json --offload frozen --memory 1GB --ranks 1 --num-layers 1"
    plan.main(flags.split())
    printed = json.loads(capsys.readouterr().out)
    for place, keys in PLAN.items():
        part = printed
        for key in place:
            part = part[key]
        assert set(keys.split()) <= part.keys(), place
    links = printed["stages"]["3"]["seconds"]
    assert {"1 Gbit Ethernet", "10 Gbit Ethernet", "Thunderbolt"} <= links.keys()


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
        ("sharded_optim.doctor", ["--timeout", "--offload-dir", "--benchmark"]),
        (
            "sharded_lm.fuse",
            ["--model", "--adapter-path", "--save-path", "--dequantize", "--export-gguf"],
        ),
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


def test_the_variable_for_tracebacks_keeps_its_name(monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")  # The command sets it for good.
    with pytest.raises(SystemExit, match="1"):
        lora.main(["--iters", "many"])
    monkeypatch.setenv("SHARDED_OPTIM_TRACEBACK", "1")
    with pytest.raises(ValueError, match="many"):
        lora.main(["--iters", "many"])
