"""`sharded_lm.lora --resume` on real ranks, after kills and signals."""

import contextlib
import fcntl
import json
import os
import random
import select
import signal
import subprocess
import sys
import termios
import threading
import time
from collections import Counter
from pathlib import Path

import mlx.core as mx
import pytest

from sharded_lm import lora
from sharded_lm.training.output import Output
from sharded_lm.training.reports import Reports
from tests.support import cluster
from tests.support.checkpoints import listing
from tests.support.forked import Forked
from tests.support.marks import slow
from tests.support.tiny_model import DATA, write_model

ITERS = 8
# Saves at 3 and 6, the first between two updates. The checkpoints are of 2, 6 and 8.
CONFIG = {
    "train": True,
    "adapter_path": "out",
    "iters": ITERS,
    "batch_size": 2,
    "grad_accumulation_steps": 2,
    "save_every": 3,
    "steps_per_eval": 4,
    "steps_per_report": 1,
    "val_batches": 1,
    "max_seq_length": 64,
    "num_layers": 1,
    "optimizer": "adamw",
    "lr_schedule": {
        "name": "cosine_decay",
        "arguments": [0.01, 6],
        "warmup": 1,
        "warmup_init": 0.005,
    },
    "lora_parameters": {"rank": 2, "scale": 4.0, "dropout": 0.2, "keys": ["self_attn.v_proj"]},
    "zero_stage": 3,
}
DISK_CALLS = {"fsync", "replace", "unlink", "rmdir", "mkdir"}


def watch_saves(see):
    """Call `see("call")` before each builtin that a save calls, and `see("disk")` before some."""

    def profile(frame, event, function):
        if event == "c_call" and function.__name__ in DISK_CALLS:
            see("disk")
        elif event == "c_call" and "sharded_optim" in frame.f_code.co_filename:
            see("call")

    def watched(save):
        def run(*args):
            sys.setprofile(profile)
            try:
                save(*args)
            finally:
                sys.setprofile(None)

        return run

    Output.save_weights = watched(Output.save_weights)
    Output.save_checkpoint = watched(Output.save_checkpoint)


def after_iteration(iteration, action):
    report = Reports.report

    def reporting(self, reported):
        report(self, reported)
        if reported == iteration:
            action()

    Reports.report = reporting


def lose_output(kind):
    """As when a launcher dies, or when the terminal closes and the launcher then ends its ranks."""
    reader, writer = os.pipe() if kind == "pipe" else os.openpty()
    os.close(reader)
    os.dup2(writer, 1)
    os.dup2(writer, 2)
    for number in (signal.SIGHUP, signal.SIGTERM) if kind == "terminal" else ():
        os.kill(os.getpid(), number)
        time.sleep(0.2)


def on_a_rank(rank, argv, mishaps):
    """The command, uncompiled. `mishaps` gives a rank a kind of mishap, and its moment."""
    kind, moment = mishaps.get(rank, (None, None))
    counts = Counter()

    def send(number=signal.SIGKILL):
        os.kill(os.getpid(), number)

    def see(event):
        counts[event] += 1
        if (event, counts[event]) == (kind, moment):
            send()

    def hang():
        print("hanging", file=sys.stderr, flush=True)
        time.sleep(600)

    timer = threading.Timer(moment[1], send) if kind == "timer" else None
    if timer:
        after_iteration(moment[0], timer.start)
        after_iteration(ITERS, timer.join)
    elif kind in ("pipe", "terminal"):
        after_iteration(moment, lambda: lose_output(kind))
    elif kind == "hang":
        after_iteration(moment, hang)
    elif isinstance(kind, signal.Signals):
        after_iteration(moment, lambda: (send(kind), time.sleep(0.5)))
    elif kind:
        watch_saves(see)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Even if the tests run under nohup.
    mx.disable_compile()
    lora.main(argv)
    if kind == "count":
        Path("../counts").with_suffix(f".{rank}").write_text(json.dumps(counts))


def run(folder, argv, mishaps=None):
    with Forked(2, folder, on_a_rank, argv, mishaps or {}) as ranks:
        return ranks.wait()


def succeed(folder, argv, mishaps=None):
    outcomes = run(folder, argv, mishaps)
    assert [outcome.status for outcome in outcomes] == [0, 0], outcomes
    assert not any(path.is_file() for path in folder.glob("rank1/**/*"))
    return outcomes


def saved(folder):
    """Every weights file and checkpoint that is in sight, byte for byte."""
    out = folder / "rank0/out"
    paths = [*out.glob("[!.]*.safetensors"), *out.glob("checkpoints/[!.]*/*")]
    return {str(path.relative_to(out)): path.read_bytes() for path in paths}


def losses(folder):
    rows = map(json.loads, (folder / "rank0/out/metrics.jsonl").read_text().splitlines())
    return [(row["iteration"], row["loss"]) for row in rows]


@pytest.fixture(scope="module")
def argv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    model = write_model(folder / "model", num_hidden_layers=2)
    (folder / "data").mkdir()
    # Three batches an epoch, so that the run shuffles again after a resume.
    for name in ("train.jsonl", "valid.jsonl"):
        rows = (DATA / name).read_text().splitlines(keepends=True)
        (folder / "data" / name).write_text("".join(rows[:6]))
    config = CONFIG | {"model": str(model), "data": str(folder / "data")}
    (folder / "config.yaml").write_text(json.dumps(config))
    return ["-c", str(folder / "config.yaml")]


@pytest.fixture(scope="module")
def straight(argv, tmp_path_factory):
    folder = tmp_path_factory.mktemp("straight")
    succeed(folder, argv, {0: ("count", None), 1: ("count", None)})
    assert listing(folder / "rank0/out/checkpoints") == ["0000006", "0000008"]
    return folder


def assert_resumes(folder, argv, straight):
    newest = max((int(p.name) for p in folder.glob("rank0/out/checkpoints/[!.]*")), default=0)
    said = succeed(folder, [*argv, "--resume"])[0].output
    assert (f"resuming after iteration {newest} " if newest else "starting afresh") in said
    assert saved(straight).items() <= saved(folder).items()
    assert losses(folder) == losses(straight)
    assert list(folder.rglob("*.partial")) == []


def seeded_kill(seed, straight):
    """Rank 0 or 1: before a change to the disk, elsewhere in a save, or some time after a step."""
    rng = random.Random(seed)
    rank, kind = [(0, "disk"), (1, "call"), (0, "timer"), (0, "call"), (1, "timer")][seed % 5]
    if kind == "timer":
        return rank, (kind, (rng.randrange(1, ITERS), rng.uniform(0, 0.1)))
    return rank, (kind, rng.randint(1, json.loads((straight / f"counts.{rank}").read_text())[kind]))


@pytest.fixture(scope="module")
def offloaded(argv, tmp_path_factory):
    """The flags of a full tune with all its state on disk, and its uninterrupted run."""
    folder = tmp_path_factory.mktemp("offloaded")
    flags = [*argv, "--fine-tune-type", "full", "--num-layers", "-1", "--offload", "all"]
    flags += ["--offload-dir", "../scratch"]
    succeed(folder, flags, {0: ("count", None), 1: ("count", None)})
    return flags, folder


def assert_survives(rank, mishap, argv, straight, folder):
    # After a kill inside a collective, MLX may block until the watchdog ends the other rank.
    outcomes = run(folder, [*argv, "--timeout", "10"], {rank: mishap})
    assert outcomes[rank].status == -signal.SIGKILL, outcomes
    survivor, want = outcomes[1 - rank], saved(straight)
    # The other rank may finish, if the kill came after their last meeting.
    assert survivor.status > 0 or (survivor.status == 0 and want.items() <= saved(folder).items())
    for name, data in saved(folder).items():
        assert data in want.values() or name.startswith("checkpoints/0000002/"), name
    assert_resumes(folder, argv, straight)


@pytest.mark.long
@pytest.mark.parametrize(
    "seed", [pytest.param(s, marks=pytest.mark.slow) if s else s for s in range(50)]
)
def test_a_kill_at_a_random_moment_loses_nothing(seed, argv, straight, tmp_path):
    assert_survives(*seeded_kill(seed, straight), argv, straight, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(50))
def test_a_kill_at_a_random_moment_loses_nothing_that_was_on_disk(seed, offloaded, tmp_path):
    assert_survives(*seeded_kill(seed, offloaded[1]), *offloaded, tmp_path)
    assert listing(tmp_path / "scratch") == []


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_kill_before_each_change_to_the_disk_in_the_last_save_loses_nothing(
    argv, straight, tmp_path
):
    last = json.loads((straight / "counts.0").read_text())["disk"]
    for moment in range(last - 27, last + 1):
        assert_survives(0, ("disk", moment), argv, straight, tmp_path / str(moment))


@pytest.mark.long
@pytest.mark.parametrize(
    ("rank", "number"),
    [
        (0, signal.SIGINT),
        (1, signal.SIGTERM),
        pytest.param(1, signal.SIGHUP, marks=pytest.mark.slow),
    ],
)
def test_a_signal_on_one_rank_stops_all_at_the_next_update(rank, number, argv, straight, tmp_path):
    outcomes = succeed(tmp_path, argv, {rank: (number, 3)})
    assert ("to save a checkpoint in out/checkpoints" in outcomes[0].output) == (rank == 0)
    assert outcomes[1].output == ""
    assert "at iteration 4; continue with --resume" in outcomes[0].output
    assert listing(tmp_path / "rank0/out/checkpoints") == ["0000002", "0000004"]
    assert_resumes(tmp_path, argv, straight)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["pipe", slow("terminal")])
def test_a_run_that_cannot_print_saves_and_stops(kind, argv, straight, tmp_path):
    succeed(tmp_path, argv, {0: (kind, 2)})
    assert listing(tmp_path / "rank0/out/checkpoints") == ["0000002", "0000004"]
    assert_resumes(tmp_path, argv, straight)


@pytest.mark.long
def test_a_live_folder_is_locked_and_a_dead_runs_is_not(argv, straight, tmp_path):
    with Forked(2, tmp_path, on_a_rank, argv, {1: ("hang", 3)}) as ranks:
        ranks.wait_for(1, "hanging")
        before = saved(tmp_path)
        with pytest.raises(OSError, match="Another run is using"):
            lora.run([*argv, "--adapter-path", str(tmp_path / "rank0/out")])
        assert saved(tmp_path) == before
    assert_resumes(tmp_path, argv, straight)


def test_a_second_signal_exits_at_once_even_while_waiting_for_another_rank(argv, tmp_path):
    with Forked(2, tmp_path, on_a_rank, argv, {1: ("hang", 1)}) as ranks:
        ranks.wait_for(1, "hanging")
        os.kill(ranks.processes[0].pid, signal.SIGINT)
        ranks.wait_for(0, "Press Ctrl-C again to exit now")
        os.kill(ranks.processes[0].pid, signal.SIGTERM)
        assert ranks.wait([0])[0].status == 128 + signal.SIGTERM


def in_a_terminal():
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    fcntl.ioctl(1, termios.TIOCSCTTY, 0)


@pytest.mark.slow
def test_ctrl_c_on_the_launcher_saves_and_says_where(argv, tmp_path):
    screen, terminal = os.openpty()
    launch = [Path(sys.executable).with_name("mlx.launch"), "-n", 2]
    launch += ["--starting-port", cluster.free_ports(1)[0], "--", sys.executable, "-m"]
    command = [*launch, "sharded_lm.lora", *argv, "--iters", 9999, "--save-every", 9999]
    with subprocess.Popen(
        list(map(str, command)),
        cwd=tmp_path,
        env=os.environ | {"MLX_DISABLE_COMPILE": "1"},
        stdin=subprocess.PIPE,
        start_new_session=True,
        stdout=terminal,
        preexec_fn=in_a_terminal,
    ) as launcher:
        try:
            rows, end = tmp_path / "out/metrics.jsonl", time.monotonic() + 240
            while not (rows.exists() and rows.read_text()):
                assert time.monotonic() < end and launcher.poll() is None
                time.sleep(0.1)
            os.killpg(launcher.pid, signal.SIGINT)
            shown = b""
            while b"to save a checkpoint in out/checkpoints" not in shown:
                assert select.select([screen], [], [], 60)[0], shown
                shown += os.read(screen, 4096)
            launcher.wait(240)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGKILL)
    (name,) = listing(tmp_path / "out/checkpoints")
    assert int(name) == len(rows.read_text().splitlines()) < 9999


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [[], *(["--fine-tune-type", "full", "--zero-stage", stage] for stage in "123")],
    ids=" ".join,
)
def test_the_compiled_command_resumes_bit_for_bit(flags, argv, tmp_path):
    command = [sys.executable, "-m", "sharded_lm.lora", *argv, *flags]
    cluster.succeed(2, command, tmp_path / "straight", deadline=400)
    cluster.succeed(2, [*command, "--iters", 3], tmp_path / "stopped")
    outcomes = cluster.succeed(2, [*command, "--resume"], tmp_path / "stopped")
    assert "resuming after iteration 2 of 8" in outcomes[0].output
    assert len(saved(tmp_path / "straight")) == 7
    assert saved(tmp_path / "stopped") == saved(tmp_path / "straight")
    assert losses(tmp_path / "stopped") == losses(tmp_path / "straight")
