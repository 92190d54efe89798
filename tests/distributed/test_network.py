"""Two ranks on hosts of their own: network namespaces, joined by a link that can be cut."""

import contextlib
import json
import os
import shutil
import subprocess
import warnings
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest

from sharded_optim.distributed.watchdog import EXIT_STATUS
from sharded_optim.integration import Cluster, link_rate
from tests.distributed.common import NO_KERNELS, Job, wait_until
from tests.support import cluster


def ip(*words):
    subprocess.run(["ip", *words], check=True, timeout=60)


@pytest.fixture
def hosts():
    if not shutil.which("ip") or os.geteuid() != 0:
        pytest.skip("network namespaces need Linux, iproute2 and root")
    names = [f"sharded-optim-{os.getpid()}-{rank}" for rank in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            made = subprocess.run(["ip", "netns", "add", name], capture_output=True, text=True)
            if "not permitted" in made.stderr or "Permission denied" in made.stderr:
                pytest.skip("root in this container may not make network namespaces")
            made.check_returncode()
            stack.callback(ip, "netns", "delete", name)
        peer = ["peer", "name", "wire", "netns", names[1]]
        ip("-n", names[0], "link", "add", "wire", "type", "veth", *peer)
        for rank, name in enumerate(names):
            ip("-n", name, "address", "add", f"192.0.2.{rank + 1}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
        yield names


def ranks_on(hosts, function, folder):
    hostfile = folder / "namespaces.json"
    hostfile.write_text(json.dumps([["192.0.2.1:5000"], ["192.0.2.2:5000"]]))
    script = 'export MLX_HOSTFILE=$1; host=$2$MLX_RANK; shift 2; exec ip netns exec "$host" "$@"'
    command = ["sh", "-c", script, "sh", hostfile, hosts[0][:-1], *cluster.call(function)]
    return cluster.Ranks(2, command, folder, env=NO_KERNELS)


def train_for_ever():
    job = Job()
    job.step(3)
    job.shorten_timeout(3)
    Path("training").touch()
    job.step(10**9)


@pytest.mark.slow
def test_a_link_cut_in_mid_run_ends_both_ranks_with_a_message(hosts, tmp_path):
    with ranks_on(hosts, train_for_ever, tmp_path) as ranks:
        wait_until(lambda: len(list(tmp_path.glob("rank*/training"))) == 2)
        assert all(process.poll() is None for process in ranks.processes)
        ip("-n", hosts[0], "link", "set", "wire", "down")
        for rank, outcome in enumerate(ranks.wait(120)):
            assert outcome.status == EXIT_STATUS
            assert f"has waited 3 s for rank {1 - rank}" in outcome.output


def wrap_a_large_layer():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mx.random.seed(0)
        Job(nn.Sequential(nn.Linear(2500, 2500)))
    return [str(warning.message) for warning in caught], link_rate(Cluster(None, 60), 2**20)


@pytest.mark.slow
def test_a_slow_link_is_measured_and_needs_no_warning(hosts, tmp_path):
    for name in hosts:
        limit = ["tbf", "rate", "20mbit", "burst", "32kb", "latency", "1s"]
        ip("netns", "exec", name, "tc", "qdisc", "add", "dev", "wire", "root", *limit)
    with ranks_on(hosts, wrap_a_large_layer, tmp_path) as ranks:
        assert [outcome.status for outcome in ranks.wait(240)] == [0, 0]
    warned, rate = json.loads((tmp_path / "rank0/result.json").read_text())
    # The link sets the upper bound, whatever else the machine is doing.
    assert not warned and 0 < rate < 1.1 * 20e6 / 8
