"""Ranks split a machine's memory only if they are on the same machine."""

import socket
from types import SimpleNamespace

import psutil
import pytest

from sharded_lm.inputs import options
from sharded_lm.planning import auto
from sharded_optim.integration import Cluster
from sharded_optim.testing import run_ranks
from tests.distributed.common import this_rank


@pytest.fixture
def planned_budgets(monkeypatch):
    """Two ranks with one host name and the given addresses: what the planner is told they have."""
    questions = []

    def ask(question, seconds):
        questions.append(question)
        return {"error": "not planned"}

    def play(_):
        args, given, _ = options.read(["--train"])
        auto.settle(args, auto.left_to_us(given), Cluster(None, 60), lambda *_: None)

    def budgets(addresses):
        def interfaces():
            own = SimpleNamespace(family=socket.AF_INET, address=addresses[this_rank()])
            return {"en0": [own]}

        monkeypatch.setattr(psutil, "net_if_addrs", interfaces)
        run_ranks(2, play)
        return questions[-1][1]

    monkeypatch.setattr(auto, "_ask_child", ask)
    monkeypatch.setattr(auto, "machine_memory", lambda: 16 * 10**9)
    return budgets


def test_two_machines_with_one_name_each_plan_on_their_own_memory(planned_budgets):
    apart = planned_budgets(["192.0.2.1", "192.0.2.2"])
    together = planned_budgets(["192.0.2.1", "192.0.2.1"])
    assert min(apart) >= 12 * 10**9
    assert together == [budget // 2 for budget in apart]
