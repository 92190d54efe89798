"""When a machine leaves, the rest say what is safe, and the same config resumes on them."""

import json
import os
import shlex
import signal
import time

import mlx.core as mx
import pytest

from sharded_lm import lora
from sharded_optim.distributed import watchdog
from sharded_optim.distributed.cluster import Cluster
from tests.lm.training.test_interruptions import after_iteration
from tests.support.forked import Forked
from tests.support.marks import slow
from tests.support.parity import assert_same_weights, read_files
from tests.support.tiny_model import DATA

CONFIG = {"train": True, "adapter_path": "out", "iters": 4, "save_every": 2, "zero_stage": 3}
CONFIG |= {"num_layers": 1, "val_batches": 1, "steps_per_report": 1, "batch_size": 4}
CONFIG |= {"row_shares": [1, 3], "shares": [1, 2]}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_after_the_next_meeting():
    meet = Cluster.meet

    def last_meeting(*args, **keywords):
        meet(*args, **keywords)
        if args[1] == "a training step":
            die()

    Cluster.meet = last_meeting


def get_sigterm():
    """As from a launcher, once another rank has died."""
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.2)


def lose_a_rank(rank, argv, leaver, iteration, leave):
    watchdog._LEAST_PATIENCE_SECONDS = watchdog._PATIENCE_FACTOR = 2
    if rank == leaver:
        after_iteration(iteration, leave)
    else:
        after_iteration(iteration, get_sigterm)
    mx.disable_compile()
    lora.main(argv)


def last_words(model, folder, leaver, iteration, leave):
    """All that the survivor prints after its last report."""
    config = folder / "my config.yaml"
    config.write_text(json.dumps(CONFIG | {"model": str(model), "data": str(DATA)}))
    with Forked(2, folder, lose_a_rank, ["-c", str(config)], leaver, iteration, leave) as ranks:
        outcomes = ranks.wait(deadline=200)
    assert outcomes[leaver].status == -signal.SIGKILL and outcomes[1 - leaver].status > 0, outcomes
    lines = outcomes[1 - leaver].output.rpartition(" left\n")[2].splitlines()
    usual = ("  iter ", "[ring] ", "Rank 0: got SIGTERM, and is stopping. Again to exit now.")
    return [line for line in lines if line and not line.startswith(usual)]


@pytest.mark.long
@pytest.mark.parametrize("leave", [die, slow(die_after_the_next_meeting)])
def test_the_survivor_gives_one_message_whose_command_resumes_alone(
    leave, model, tmp_path, monkeypatch, capsys
):
    (message,) = last_words(model, tmp_path, 1, 3, leave)
    assert "rank 1" in message and "Iteration 2 is safe in out/checkpoints." in message
    name, *argv = shlex.split(message.partition("Run: ")[2])
    assert name == "sharded_lm.lora"
    monkeypatch.chdir(tmp_path / "rank0")
    lora.run(argv)
    said = capsys.readouterr().out
    assert "row_shares 1,3 do not fit 1 rank" in said and "shares 1,2 do not fit" in said
    assert "resuming after iteration 2 of 4" in said
    assert (tmp_path / "rank0/out/checkpoints/0000004").is_dir()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("leaver", "iteration", "safe"),
    [(1, 1, "There is no checkpoint"), (0, 3, "Iteration 2 is safe")],
)
def test_only_a_checkpoint_that_exists_is_promised(leaver, iteration, safe, model, tmp_path):
    (message,) = last_words(model, tmp_path, leaver, iteration, die)
    assert safe in message


@pytest.mark.parametrize(
    ("flags", "before", "after"),
    [
        slow("--batch-size 4 --row-shares 1,3", 2, 1),
        slow("--batch-size 4 --row-shares 1,1,2 --shares 1,2,2", 3, 2),
    ],
)
def test_resuming_on_fewer_ranks_trains_as_if_none_had_left(flags, before, after, command):
    def weights(folder):
        return read_files(folder)["adapters.safetensors"][1]

    want = weights(command(f"{flags} --iters 4", "straight", before))
    start = weights(command(f"{flags} --iters 2", "resumed", before))
    got = weights(command(f"{flags} --iters 4 --resume", "resumed", after))
    assert_same_weights(got, want, start)


def test_a_batch_that_the_rest_do_not_divide_resumes(command):
    def weights(folder):
        return read_files(folder)["adapters.safetensors"][1]

    want = weights(command("--batch-size 3 --iters 2", "straight"))
    start = weights(command("--batch-size 3 --iters 1", "resumed"))
    got = weights(command("--batch-size 3 --iters 2 --resume", "resumed", ranks=2))
    assert_same_weights(got, want, start)
