"""The compatibility page holds the rows of passing tests, and nothing else."""

import subprocess
import sys

from tests.compatibility import ROOT, render

TESTS = """
import pytest

def test_passes(record_property):
    record_property("compatibility", ["Optimizers", "Lion", "works"])

def test_skips(record_property):
    record_property("compatibility", ["Optimizers", "Skipped", "works"])
    pytest.skip()

def test_gives_no_row():
    raise AssertionError
"""


def generate(folder, tests):
    (folder / "test_rows.py").write_text(tests)
    script = (
        "import sys, pathlib; from tests.compatibility import main; "
        "sys.exit(main(sys.argv[1:2], pathlib.Path(sys.argv[2])))"
    )
    command = [sys.executable, "-c", script, folder / "test_rows.py", folder / "page.md"]
    return subprocess.run(command, cwd=ROOT, timeout=300, check=False).returncode


def test_passing_tests_rewrite_their_own_section(tmp_path):
    old = {"Optimizers": {"Gone": {"works"}}, "Trainers": {"Kept": {"refused"}}}
    (tmp_path / "page.md").write_text(render(old))
    assert generate(tmp_path, TESTS) == 0
    assert (tmp_path / "page.md").read_text() == render(old | {"Optimizers": {"Lion": {"works"}}})
    assert "| Lion | works |" in (tmp_path / "page.md").read_text()


def test_a_failure_fails_the_command_and_writes_nothing(tmp_path):
    assert generate(tmp_path, TESTS.replace("pytest.skip()", "assert False")) == 1
    assert not (tmp_path / "page.md").exists()
