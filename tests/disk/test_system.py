"""What is said to macOS, seen through doubles of its calls."""

import fcntl
import os
import plistlib
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import mlx.optimizers as optim
import pytest

from sharded_optim.disk import system
from sharded_optim.disk.locator import Locator
from sharded_optim.disk.reader import Reader
from sharded_optim.disk.scratch import Scratch
from sharded_optim.plan import memory
from tests.support import models
from tests.support.parity import loop_run

MACOS = SimpleNamespace(platform="darwin", maxsize=sys.maxsize)
F_NOCACHE = 48
# In the form that Apple's `vm_stat.c` prints. Other programs hold most of the inactive pages.
VM_STAT = "Mach Virtual Memory Statistics: (page size of 16384 bytes)\n" + "".join(
    f"{name + ':':30} {pages:16}.\n"
    for name, pages in {
        "Pages free": 4000,
        "Pages active": 400_000,
        "Pages inactive": 390_000,
        "Pages speculative": 700,
        "Pages purgeable": 20,
        "Pages purged": 99_999,
        "File-backed pages": 50_000,
        "Anonymous pages": 740_700,
    }.items()
)


@pytest.fixture
def macos(monkeypatch):
    """Notes the commands that are run, and each descriptor that is to pass the cache by."""
    seen = SimpleNamespace(commands=[], uncached=[])

    def control(descriptor, command, value):
        assert (command, value) == (F_NOCACHE, 1)
        mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        seen.uncached.append((descriptor, mode))

    def run(command, **_):
        seen.commands.append(command)
        return SimpleNamespace(stdout=VM_STAT)

    for module in (system, memory):
        monkeypatch.setattr(module, "sys", MACOS)
    monkeypatch.setattr(system, "fcntl", SimpleNamespace(fcntl=control, F_NOCACHE=F_NOCACHE))
    monkeypatch.setattr(subprocess, "run", run)
    return seen


def test_other_programs_inactive_pages_are_not_unused(macos):
    assert memory.unused_memory() == (4000 + 20 + 50_000) * 16384


def test_a_scratch_folder_is_not_backed_up(macos, tmp_path):
    scratch = Scratch(tmp_path, 0)
    ((*_, attribute, value, folder),) = macos.commands
    assert attribute == "com.apple.metadata:com_apple_backup_excludeItem"
    assert plistlib.loads(bytes.fromhex(value)) == "com.apple.backupd"
    assert Path(folder) == scratch.path


def test_scans_pass_the_cache_by_and_single_rows_do_not(macos, tmp_path, monkeypatch):
    used, preadv, load = [], os.preadv, mx.load
    monkeypatch.setattr(os, "preadv", lambda fd, *rest: used.append(fd) or preadv(fd, *rest))
    monkeypatch.setattr(mx, "load", lambda path, *a, **k: used.append(path) or load(path, *a, **k))
    (place,) = Locator().place([mx.ones((8, 4))], tmp_path)
    ((uncached, _),) = macos.uncached
    Reader().whole(place)
    Reader().rows(place, [3], packed=True)
    lazy, whole, row = used
    assert lazy == f"/dev/fd/{uncached}" and whole == uncached != row


def test_spills_pass_the_cache_by_both_ways(macos, tmp_path):
    loop_run(models.Net(), optim.Adam(0.1), 3, steps=1, offload="all", offload_dir=tmp_path)
    assert {os.O_WRONLY, os.O_RDONLY} <= {mode for _, mode in macos.uncached}
