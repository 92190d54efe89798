"""The doctor passes a sound cluster, and fails any other with a reason."""

import json
import os
import re
import subprocess
import sys

import mlx.core as mx
import pytest
from mlx.utils import tree_map

from sharded_optim import doctor
from sharded_optim.checkup import benchmark, child
from sharded_optim.checkup.trial import Shape
from sharded_optim.distributed import selftest
from sharded_optim.distributed.cluster import Cluster
from sharded_optim.distributed.collectives import Collectives
from sharded_optim.testing import run_ranks
from tests.distributed.common import NEEDS_MPI, NO_KERNELS, mlx_launch, this_rank
from tests.distributed.test_selftest import floats, one_element, spoil
from tests.support import cluster

COMMAND = [sys.executable, "-m", "sharded_optim.doctor"]


def finding(*findings):
    """A child that is quick, and reports these."""
    return [sys.executable, "-c", f"print({json.dumps(findings)!r})"]


def with_a_quick_child():
    child._COMMAND = finding(["plan", "ok", "as planned"])
    doctor.main([])


def assert_report(report, backend, ranks):
    assert f"{backend}, {ranks} ranks" in report
    starts = [f"rank {rank}" for rank in range(ranks)] + [
        "self-test",
        "latency",
        "bandwidth",
        "disk 1",
    ]
    for start in [*starts, "stage 1    ok", "stage 2    ok", "stage 3    ok"]:
        assert f"\n{start}" in report
    assert "\noffload    frozen: ok" in report and "\noffload    all: ok" in report
    assert all(f"plan {rank}" in report for rank in range(ranks))
    assert report.rstrip().endswith("all checks passed")


@pytest.mark.long
def test_a_sound_ring_passes_under_mlx_launch(tmp_path):
    # mlx.launch exits with 0 whatever its ranks do.
    script = '"$@"; echo $? >status$MLX_RANK'
    command = [
        *mlx_launch(2),
        "--",
        "/bin/sh",
        "-c",
        script,
        "sh",
        *cluster.call(with_a_quick_child),
    ]
    env = os.environ | {"PYTHONPATH": str(cluster.ROOT)}
    done = subprocess.run(
        command, cwd=tmp_path, env=env, input="", capture_output=True, text=True, timeout=300
    )
    assert_report(done.stdout, "ring", 2)
    assert [(tmp_path / f"status{rank}").read_text() for rank in range(2)] == ["0\n", "0\n"]


def small_benchmark():
    child._COMMAND = finding()
    benchmark._ON_CPU = benchmark._ON_GPU = Shape(width=64, steps=2)
    doctor.main(["--benchmark"])


@pytest.mark.long
def test_the_benchmark_prints_a_table_beside_the_plain_optimizer(tmp_path):
    first, second = cluster.succeed(2, cluster.call(small_benchmark), tmp_path, env=NO_KERNELS)
    rows = [line.split(" | ") for line in first.output.splitlines() if line.startswith("| ")][1:]
    assert [row[0] for row in rows] == ["| plain", "| stage 1", "| stage 2", "| stage 3"]
    assert all(float(row[1]) < 1e-3 and float(row[4]) > 0 for row in rows)
    assert second.output == ""


@pytest.mark.parametrize(
    ("times", "share"), [((2, 5, 3), 1), ((2, 3, 2.75), 0.25), ((2, 2.1, 2), None)]
)
def test_the_hidden_share_is_of_the_shorter_of_compute_and_transfers(times, share):
    assert benchmark.hidden_share(*times) == share


@pytest.mark.slow
@NEEDS_MPI
def test_a_sound_mpi_cluster_passes(tmp_path):
    first, *others = cluster.succeed(3, COMMAND, tmp_path, backend="mpi", env=NO_KERNELS)
    assert_report(first.output, "mpi", 3)
    assert [other.output for other in others] == ["", ""]


def test_one_rank_passes_with_a_hint_and_without_mlx_lm():
    code = f"import sys, sharded_optim.doctor as d; d.child._COMMAND = {finding()}; d.main([]); "
    code += "assert 'mlx_lm' not in sys.modules"
    env = os.environ | NO_KERNELS
    report = subprocess.check_output([sys.executable, "-c", code], env=env, text=True, timeout=120)
    assert "1 rank: start this with mlx.launch" in report


def test_a_lone_rank_under_a_launcher_fails(tmp_path):
    (outcome,) = cluster.outcomes(1, COMMAND, tmp_path, env={"MLX_WORLD_SIZE": "2"})
    assert outcome.status == 1
    assert outcome.output.startswith("sharded_optim.doctor: FAILED: The launcher started")


def statuses(prepare=lambda group: None):
    def play(group):
        prepare(group)
        with pytest.raises(SystemExit) as stop:
            doctor.main([])
        return stop.value.code

    return run_ranks(2, play)


# Each fake rank's `catch_warnings` restores the filters out of turn.
@pytest.mark.filterwarnings("default")
class TestFailures:
    def test_a_corrupt_link_fails(self, capsys):
        assert statuses(lambda group: spoil(group, "all_gather", one_element, floats)) == [1, 1]
        assert "FAILED: The ring backend failed the self-test" in capsys.readouterr().err

    def test_different_versions_fail_after_they_are_listed(self, capsys, monkeypatch):
        monkeypatch.setattr(doctor, "versions", lambda: {"MLX": f"0.4{this_rank()}"})
        assert statuses() == [1, 1]
        report, errors = capsys.readouterr()
        assert "MLX 0.40" in report and "MLX 0.41" in report
        assert "differ in the version of MLX" in errors

    def test_a_stage_that_trains_differently_fails(self, capsys, monkeypatch):
        real = Collectives.start_reduce_scatter
        monkeypatch.setattr(selftest, "check_collectives", lambda cluster: None)
        monkeypatch.setattr(
            Collectives, "start_reduce_scatter", lambda c, x, n: real(c, x * 1.01, n)
        )
        assert statuses() == [1, 1]
        report, errors = capsys.readouterr()
        assert "differs from the plain optimizer" in errors and "passed" not in report

    def test_frozen_weights_that_are_read_wrongly_fail(self, capsys, monkeypatch):
        load = mx.load

        def misread(*args, **keywords):
            return tree_map(lambda array: array[::-1], load(*args, **keywords))

        monkeypatch.setattr(mx, "load", misread)
        assert statuses() == [1, 1]
        assert "FAILED: offload=frozen differs from the plain" in capsys.readouterr().err


class TestFindings:
    @pytest.fixture(autouse=True)
    def nothing_else(self, monkeypatch):
        for check in ("_check_disks", "_check_stages", "_check_offload"):
            monkeypatch.setattr(doctor, check, lambda *_: None)

    @pytest.mark.slow
    def test_the_loss_and_the_plan_are_tried_whatever_a_launcher_has_set(self, capsys, monkeypatch):
        alone = Cluster(None, 60)
        monkeypatch.setenv("MLX_WORLD_SIZE", "2")
        doctor._check_loss_and_planner(alone)
        loss, block, plan = capsys.readouterr().out.splitlines()
        assert re.match(r"loss 0 +ok, within .* of stock's, and adds 0\.\d+ of a logits", loss)
        assert re.match(r"plan 0 +ok, planned [\d.]+ .B, and the run peaked at [\d.]+ .B", plan)
        assert re.match(r"block 0 +ok, planned and measured: saves", block)

    def test_a_figure_that_is_off_is_a_warning(self, capsys, monkeypatch):
        monkeypatch.setattr(child, "_COMMAND", finding(["plan", "warning", "1 MB and 2 MB"]))
        doctor.main([])
        assert capsys.readouterr().out.endswith(
            "warning    plan 0: 1 MB and 2 MB\nresult     all checks passed\n"
        )

    @pytest.mark.parametrize(
        ("command", "words"),
        [
            (finding(["loss", "failed", "it differs"]), "The loss on rank 0: it differs"),
            ([sys.executable, "-c", "1 / 0"], "ended with status 1 (ZeroDivisionError"),
        ],
    )
    def test_a_wrong_value_or_a_crash_fails(self, command, words, capsys, monkeypatch):
        monkeypatch.setattr(child, "_COMMAND", command)
        with pytest.raises(SystemExit, match="1"):
            doctor.main([])
        assert words in capsys.readouterr().err


@pytest.mark.parametrize("value", ["0", "-1", "nan", "soon"])
def test_a_bad_timeout_is_refused(value, capsys):
    with pytest.raises(SystemExit, match="2"):
        doctor.main([f"--timeout={value}"])
    assert "--timeout" in capsys.readouterr().err
