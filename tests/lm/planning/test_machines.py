"""Ranks split a machine's memory only if they are on it, and leave other programs theirs."""

import socket
from dataclasses import asdict
from types import SimpleNamespace

import psutil
import pytest

from sharded_lm import plan
from sharded_lm.inputs import options
from sharded_lm.planning import auto, machine
from sharded_lm.planning.pace import USUAL_MAC
from sharded_optim.integration import Cluster
from sharded_optim.testing import run_ranks
from tests.distributed.common import this_rank
from tests.lm.planning.test_plan import SMALL, write_headers


@pytest.fixture
def planned_budgets(monkeypatch):
    """Two ranks with one host name and the given addresses: what the planner is told they have."""
    questions = []

    def ask(child, question, *_):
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
    monkeypatch.setattr(auto, "_start_child", object)
    monkeypatch.setattr(machine, "machine_memory", lambda: 16 * 10**9)
    return budgets


def test_two_machines_with_one_name_each_plan_on_their_own_memory(planned_budgets):
    apart = planned_budgets(["192.0.2.1", "192.0.2.2"])
    together = planned_budgets(["192.0.2.1", "192.0.2.1"])
    assert min(apart) >= 12 * 10**9
    assert together == [budget // 2 for budget in apart]


def test_spare_memory_is_what_no_other_program_uses(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=123))
    args = plan.parse(["--ranks", "1", "--max-seq-length", "32"])
    assert machine.unused_of([machine.Machine.here(args)] * 2) == [61, 61]

    write_headers(tmp_path, **SMALL)
    args.model, args.num_layers, args.batch_size = str(tmp_path), 2, 1

    def choose(unused):
        return auto._choose(vars(args), [10**10], [unused], ["offload"], 1e9, [asdict(USUAL_MAC)])

    roomy = choose(10**10)
    crowded, full = choose(roomy.peak_bytes), choose(1)
    assert [own.set_up.offload for own in (roomy, crowded, full)] == ["none", "frozen", "frozen"]
    # With nothing free it still runs, in the least memory that it can.
    assert full.kept_units == 0 < crowded.kept_units
    assert full.peak_bytes < crowded.peak_bytes < roomy.peak_bytes
