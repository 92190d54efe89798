"""No GPU waits for a slower rank, link or disk: real ring ranks, on the stand-in for Metal.

A wait is the stand-in's own record of a command buffer that was held up by an event. Each check has
a control, in which the host does not wait and the GPU does.
"""

import json
import os
import subprocess

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from mlx_lm import load
from mlx_lm.tuner import trainer
from mlx_lm.tuner.utils import linear_to_lora_layers

from sharded_lm import fuse, generate, lora
from sharded_lm.compat import saves
from sharded_lm.generating import loading as generating
from sharded_optim import ShardedOptimizer
from sharded_optim.checkpoint import tensorfile
from sharded_optim.disk import source, spill
from sharded_optim.distributed.collectives import Collectives
from sharded_optim.state import loading
from tests.lm.generating.test_generate import write
from tests.support import cluster, models, parity
from tests.support.marks import needs_standin, slow
from tests.support.tiny_model import DATA, write_model

pytestmark = needs_standin

# Added to each command buffer, of which these tiny models fill one in a few milliseconds.
SLOW_RANK = {"MLX_STANDIN_DELAY": "0.04"}
SLOWER_RANK = {"MLX_STANDIN_DELAY": "0.2"}
SLOW_DISK, SLOW_LINK = {"SLOW_DISK": "0.5"}, {"SLOW_LINK": "0.5"}
# Below one slow read or send, and so also below the second that is promised.
LONGEST_WAIT = 0.4


@pytest.fixture(scope="module")
def slow_io(tmp_path_factory):
    library = tmp_path_factory.mktemp("slow_io") / "slow_io.so"
    code = cluster.ROOT / "tests/standin/slow_io.cpp"
    subprocess.run(["g++", "-shared", "-fPIC", code, "-o", library], check=True)
    return library


@pytest.fixture
def longest_wait(slow_io, tmp_path):
    """Runs `function(*args)` on each rank, of which the last has the settings `slowed`."""

    def measure(ranks, slowed, function, *args, timeout=5):
        log = tmp_path / "waits.jsonl"
        log.unlink(missing_ok=True)
        env = {"MLX_STANDIN_LOG": str(log), "MLX_STANDIN_TIMEOUT": str(timeout)}
        env["LD_PRELOAD"] = f"{slow_io} {os.environ.get('LD_PRELOAD', '')}"
        settings = " ".join(f"{name}={value}" for name, value in slowed.items())
        script = f'[ "${{MLX_RANK:-0}}" = {ranks - 1} ] && export {settings}; exec "$@"'
        command = ["sh", "-c", script, "sh", *cluster.call(function, *args)]
        cluster.succeed(ranks, command, tmp_path, env=env, deadline=550)
        records = [json.loads(line) for line in log.read_text().splitlines()]
        assert {record["rank"] for record in records} == set(range(ranks))
        print([(record["longest_wait"], record["waiter"]) for record in records])
        return max(record["longest_wait"] for record in records)

    return measure


def let_the_gpu_wait():
    """The control: takes away what makes the host wait."""
    loading.finish_loads = tensorfile.finish_loads = lambda arrays: None
    source.once_read = spill.once_read = lambda load, stream: load
    Collectives.await_sums = lambda self, gradients: self.chain.follow(gradients)
    saves.keep_in_step = lambda handle: None


def command(model, flags, control=False):
    """A run that validates and saves, and then one that resumes it and tests."""
    if control:
        let_the_gpu_wait()
    usual = f"--model {model} --data {DATA} --train --batch-size 2 --num-layers 1 --save-every 2"
    usual += f" --val-batches 4 --steps-per-report 1 --offload-dir scratch {flags}"
    lora.run(f"{usual} --iters 2".split())
    lora.run(f"{usual} --iters 4 --resume --test --test-batches 4".split())


def bare_trainer(stage, kind, control=False):
    if control:
        let_the_gpu_wait()
    model = models.tuned(models.llama(layers=1), kind)
    rows = models.rows(24)
    args = trainer.TrainingArgs(batch_size=2, iters=1, val_batches=-1, adapter_file="adapters")
    trainer.train(model, parity.wrap(optim.SGD(0.1), model, stage), rows, rows, args)


FULL = "--fine-tune-type full"
RUNS = [
    "--zero-stage 2",
    "--zero-stage 3",
    "--zero-stage 3 --offload frozen",
    "--zero-stage 3 --offload frozen --trainable *.embed_tokens",
    f"--zero-stage 2 {FULL}",
    f"--zero-stage 3 {FULL} --shares 1,3 --compute-dtype bfloat16",
    f"--zero-stage 2 {FULL} --offload all --optimizer muon",
    f"--zero-stage 3 {FULL} --offload all --lean-state --grad-accumulation-steps 2",
]


@pytest.mark.parametrize("flags", [RUNS[0], *map(slow, RUNS[1:])])
def test_the_command_keeps_no_gpu_waiting_for_a_slow_rank(flags, longest_wait, tmp_path):
    model = write_model(tmp_path / "model", num_hidden_layers=1)
    assert longest_wait(2, SLOW_RANK, command, model, flags) < 1


@pytest.mark.slow
@pytest.mark.parametrize("flags", RUNS)
@pytest.mark.parametrize("slowed", [SLOW_DISK, SLOW_LINK], ids=["disk", "link"])
def test_the_command_keeps_no_gpu_waiting_for_a_transfer(slowed, flags, longest_wait, tmp_path):
    model = write_model(tmp_path / "model", num_hidden_layers=1)
    assert longest_wait(2, slowed, command, model, flags) < LONGEST_WAIT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("slowed", "flags", "least"),
    [
        (SLOWER_RANK, RUNS[0], 1),
        (SLOW_DISK, f"--zero-stage 3 {FULL} --offload all", LONGEST_WAIT),
    ],
    ids=["rank", "disk"],
)
def test_a_gpu_waits_in_the_command_if_the_host_does_not(
    slowed, flags, least, longest_wait, tmp_path
):
    model = write_model(tmp_path / "model", num_hidden_layers=1)
    assert longest_wait(2, slowed, command, model, flags, True, timeout=0) > least


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "kind"), [(2, "lora"), (2, "all"), (3, "lora"), (3, "all")])
def test_the_bare_trainer_keeps_no_gpu_waiting_for_a_slow_rank(stage, kind, longest_wait):
    assert longest_wait(2, SLOWER_RANK, bare_trainer, stage, kind) < 1


@pytest.mark.slow
def test_a_gpu_waits_in_the_bare_trainer_if_the_host_does_not(longest_wait):
    assert longest_wait(2, SLOWER_RANK, bare_trainer, 2, "all", True, timeout=0) > 1


def adapters_by_hand(compiled, control):
    """Two updates of many resident gradients, which the loop sums in several messages."""
    if control:
        let_the_gpu_wait()
    model = models.llama(layers=3, width=64, hidden=512)
    model.freeze()
    linear_to_lora_layers(model, 3, {"rank": 4, "scale": 4.0, "dropout": 0.0})
    optimizer = ShardedOptimizer(optim.SGD(0.1), model, stage=2)
    assert not optimizer._sharding.plan.placeholders
    state = [model.state, optimizer.state]

    def step(tokens):
        gradients = nn.value_and_grad(model, lambda: model(tokens).square().mean())()[1]
        optimizer.update(model, nn.average_gradients(gradients, all_reduce_size=50_000))

    step = mx.compile(step, state, state) if compiled else step
    for _ in range(2):
        step(mx.arange(12)[None] + mx.distributed.init().rank())
        mx.eval(state)


@pytest.mark.slow
@pytest.mark.parametrize(("compiled", "control"), [(True, False), (False, False), (True, True)])
def test_summing_adapters_keeps_no_gpu_waiting_for_the_link(compiled, control, longest_wait):
    waited = longest_wait(2, SLOW_LINK, adapters_by_hand, compiled, control)
    assert (waited > LONGEST_WAIT) == control


def write_experts(folder):
    """A model whose experts are stored apart, so that mlx-lm's `sanitize` stacks them lazily."""
    shape = {"num_hidden_layers": 1, "num_local_experts": 2, "num_experts_per_tok": 1}
    path = write_model(folder, model_type="mixtral", **shape) / "model.safetensors"
    weights = mx.load(str(path))
    mx.eval(weights)
    block = "model.layers.0.block_sparse_moe"
    for stored, stacked in [("w1", "gate_proj"), ("w2", "down_proj"), ("w3", "up_proj")]:
        for number, expert in enumerate(weights.pop(f"{block}.switch_mlp.{stacked}.weight")):
            weights[f"{block}.experts.{number}.{stored}.weight"] = expert
    mx.save_safetensors(str(path), weights, {"format": "mlx"})
    return folder


def load_and_use_gathered(folder, control):
    if control:
        let_the_gpu_wait()
    model = models.tuned(load(folder, lazy=True)[0], "lora")
    optimizer = ShardedOptimizer(optim.SGD(0.1), model, offload="frozen", offload_dir="scratch")
    with optimizer.gathered():
        mx.eval(model(mx.arange(12)[None]))


@pytest.mark.parametrize("control", [False, slow(True)])
def test_loading_and_gathered_keep_no_gpu_waiting_for_the_disk(control, longest_wait, tmp_path):
    folder = write_experts(tmp_path / "model")
    waited = longest_wait(1, SLOW_DISK, load_and_use_gathered, folder, control)
    assert (waited > LONGEST_WAIT) == control


def fuse_adapters(model, adapters, control):
    if control:
        let_the_gpu_wait()
    fuse.main(["--model", model, "--adapter-path", adapters, "--save-path", "fused"])


@pytest.mark.slow
@pytest.mark.parametrize("control", [False, True])
def test_fusing_keeps_no_gpu_waiting_for_the_disk(control, longest_wait, tmp_path):
    model, adapters = write_experts(tmp_path / "model"), tmp_path / "adapters"
    flags = f"--model {model} --data {DATA} --train --iters 1 --num-layers 1 --zero-stage 3"
    lora.run([*flags.split(), "--adapter-path", str(adapters)])
    waited = longest_wait(1, SLOW_DISK, fuse_adapters, model, adapters, control)
    assert (waited > LONGEST_WAIT) == control


def generate_text(model, control):
    if control:
        generating.finish_loads = lambda arrays: None
    generate.main(["--model", model, "--max-tokens", "2", "--memory-budget", "12MB"])


@pytest.mark.slow
@pytest.mark.parametrize("control", [False, True])
def test_generating_keeps_no_gpu_waiting_for_the_disk(control, longest_wait, tmp_path):
    model = write(tmp_path / "model", "cut experts", num_hidden_layers=2)
    waited = longest_wait(1, SLOW_DISK, generate_text, str(model), control)
    assert (waited > LONGEST_WAIT) == control
