"""With an MLX whose graphs cannot be read, a run is slower and right, or is truly refused."""

import gc
import json

import mlx.core as mx
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx_lm import load

from sharded_lm import checkup, fuse, generate, lora, plan
from sharded_optim import ShardedOptimizer
from sharded_optim.compat import loads
from sharded_optim.distributed import selftest
from sharded_optim.state import loading
from tests.distributed import test_gpu_waits as waits
from tests.distributed.test_gpu_waits import longest_wait, slow_io  # noqa: F401
from tests.lm.generating.test_generate import write
from tests.support import cluster, models
from tests.support.marks import needs_standin, slow
from tests.support.tiny_model import DATA, write_model

SWITCH = "SHARDED_OPTIM_READ_GRAPHS"


@pytest.fixture(autouse=True)
def unreadable(monkeypatch):
    monkeypatch.setenv(SWITCH, "0")


def test_a_model_of_three_budgets_trains_from_the_disk_within_one(tmp_path, capsys):
    shape = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 32}
    model = write_model(tmp_path / "model", **shape)
    budget = (model / "model.safetensors").stat().st_size // 3
    data = tmp_path / "data"
    data.mkdir()
    (data / "train.jsonl").write_text(json.dumps({"text": "one two three " * 2}) + "\n")

    def train(name, flags):
        usual = f"--model {model} --data {data} --train --iters 2 --batch-size 1 --num-layers 2"
        usual += f" --optimizer sgd --learning-rate 0.01 --adapter-path {tmp_path / name}"
        gc.collect()
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        lora.run(f"{usual} {flags}".split())
        return mx.get_peak_memory() - before, mx.load(str(tmp_path / name / "adapters.safetensors"))

    peak, got = train("disk", f"--memory-budget {budget}")
    assert " ".join(capsys.readouterr().out.split()).count("cannot be read") == 1
    peak_in_memory, want = train("memory", "--zero-stage 3")
    assert peak <= budget < peak_in_memory
    for name, weight in want.items():
        np.testing.assert_allclose(got[name], weight, atol=1e-6)


def test_the_plan_and_the_doctor_give_the_true_reason(tmp_path):
    model = write_model(tmp_path, num_hidden_layers=1)
    with pytest.raises(SystemExit, match="cannot read the graphs of this MLX release"):
        plan.main(["--model", str(model), "--tflops", "1", "--num-layers", "1"])
    _, verdict, text = checkup.check_plan(checkup._SMALL)
    assert verdict == "warning" and "cannot be read" in text


def lose_the_guards():
    """The control: the commands then do as if `finish_loads` could find the reads."""
    loads.loads_are_hidden = loading.loads_are_hidden = lambda: False


def use_experts(name, model, control):
    if control:
        lose_the_guards()
    run = f"--model {model} --data {DATA} --train --iters 1 --num-layers 1 --val-batches 1"
    if name == "lora":
        lora.run(f"{run} --batch-size 1 --memory-budget 1GB".split())
    elif name == "dora":
        lora.run(f"{run} --batch-size 1 --zero-stage 3 --fine-tune-type dora".split())
    elif name == "fuse":
        fuse.main(["--model", model, "--adapter-path", f"{model}/../adapters"])
    else:
        generate.main(["--model", model, "--max-tokens", "2", "--memory-budget", "12MB"])


@needs_standin
@pytest.mark.parametrize("control", [False, slow(True)])
@pytest.mark.parametrize("name", ["lora", *map(slow, ["dora", "fuse", "generate"])])
def test_no_gpu_waits_for_a_slow_disk(name, control, longest_wait, tmp_path):  # noqa: F811
    folder = tmp_path / "model"
    if name == "generate":
        write(folder, "cut experts", num_hidden_layers=1)
    elif name == "dora":
        write_model(folder, num_hidden_layers=1)
    else:
        waits.write_experts(folder)
    if name == "fuse":
        flags = f"--model {folder} --data {DATA} --train --iters 1 --num-layers 1 --zero-stage 3"
        lora.run([*flags.split(), "--adapter-path", str(tmp_path / "adapters")])
    waited = longest_wait(1, waits.SLOW_DISK, use_experts, name, str(folder), control)
    assert (waited > waits.LONGEST_WAIT) == control


@needs_standin
@pytest.mark.slow
@pytest.mark.parametrize("flags", [waits.RUNS[0], waits.RUNS[2], waits.RUNS[4]])
def test_no_gpu_waits_for_a_slow_rank(flags, longest_wait, tmp_path):  # noqa: F811
    model = write_model(tmp_path / "model", num_hidden_layers=1)
    assert longest_wait(2, waits.SLOW_RANK, waits.command, model, flags) < 1


@needs_standin
def test_a_callers_own_lazy_stacking_is_named(tmp_path):
    model, _ = load(waits.write_experts(tmp_path), lazy=True)
    with pytest.warns(RuntimeWarning, match=r"inside `with mx.stream\(mx.cpu\):`"):
        ShardedOptimizer(optim.SGD(0.1), models.tuned(model, "lora"))


def wrap_on_links():
    verdicts = []
    for rate in (1e9, 10):
        selftest.link_rate = lambda *_, rate=rate: rate
        try:
            ShardedOptimizer(optim.SGD(0.1), models.tuned(models.llama(layers=1), "lora"), stage=2)
            verdicts.append("")
        except ValueError as error:
            verdicts.append(str(error))
    return verdicts


@needs_standin
def test_a_sum_that_a_gpu_would_wait_too_long_for_is_refused(tmp_path):
    for fast, slow_link in cluster.launch(2, wrap_on_links, tmp_path):
        assert not fast and "a GPU would wait" in slow_link
