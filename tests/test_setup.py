"""The instructions for installing and launching work as a Mac's owner meets them."""

import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

from tests.support.cluster import ROOT, free_ports
from tests.support.tiny_model import DATA, write_model
from tests.test_examples import PAGES

LAUNCHES = re.findall(r"^mlx\.launch [^#\n]*", (ROOT / "README.md").read_text(), re.MULTILINE)
# It runs the last argument here, in the bare environment that a login over ssh has.
FAKE_SSH = """#!/bin/bash
exec env -i PATH=/usr/bin:/bin HOME="$HOME" /bin/bash -c "${@: -1}"
"""


def write_program(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def launch_over_ssh(line, folder):
    """What a line prints in a shell whose virtual environment is active."""
    write_program(folder / "bin" / "ssh", FAKE_SSH)
    hosts = [{"ssh": f"{name}.invalid", "ips": ["127.0.0.1"]} for name in ("mac1", "mac2")]
    (folder / "hosts.json").write_text(json.dumps(hosts))
    (folder / "examples").symlink_to(ROOT / "examples")
    path = os.pathsep.join(map(str, [folder / "bin", Path(sys.executable).parent, os.defpath]))
    done = subprocess.run(
        ["bash", "-c", line.replace(" -- ", f" --starting-port {free_ports(1)[0]} -- ", 1)],
        cwd=folder,
        env=os.environ | {"PATH": path},
        input="",
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    # The launcher's own status is 0 whatever happens. It warns of each rank that has another.
    assert "Node with rank" not in done.stdout, done.stdout
    return done.stdout


@pytest.mark.long
@pytest.mark.parametrize("number", [0, 1])
def test_the_readmes_launch_lines_find_their_commands_over_ssh(number, tmp_path):
    assert launch_over_ssh(f"{LAUNCHES[number]} --help", tmp_path).count("usage: ") == 2


def test_a_bare_name_is_not_found_over_ssh(tmp_path):
    line = "mlx.launch --hostfile hosts.json -- sharded_optim.doctor --help"
    with pytest.raises(AssertionError, match="not found"):
        launch_over_ssh(line, tmp_path)


@pytest.mark.slow
def test_the_readmes_doctor_passes_over_ssh(tmp_path):
    assert "all checks passed" in launch_over_ssh(LAUNCHES[0], tmp_path)


@pytest.mark.slow
def test_the_readmes_run_trains_over_ssh(tmp_path):
    job = ["--model", write_model(tmp_path / "model"), "--data", DATA, "--iters=2"]
    launch_over_ssh(f"{LAUNCHES[1]} {shlex.join(map(str, job))}", tmp_path)
    assert (tmp_path / "out" / "full" / "adapters.safetensors").exists()


@pytest.fixture
def hidden_pth(tmp_path):
    """The variables for an environment that has all our packages, and reads no `.pth` of theirs."""
    folder = tmp_path / "venv"
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "others.pth").write_text(sysconfig.get_path("purelib"))
    write_program(folder / "bin" / "pip", "#!/bin/sh\n")
    env = os.environ | {"VENV": str(folder), "PYTHONPATH": ""}
    bare = [folder / "bin" / "python", "-c", "import sharded_lm"]
    if subprocess.run(bare, cwd=tmp_path, env=env, capture_output=True).returncode == 0:
        pytest.skip("the project is not installed in editable form")
    return env


@pytest.mark.long
def test_the_test_script_finds_the_project_in_an_icloud_folder(hidden_pth):
    command = [ROOT / "scripts" / "test", "--collect-only", "tests/lm/compat/test_reuse.py"]
    done = subprocess.run(command, env=hidden_pth, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.long
def test_the_demo_finds_the_project_in_an_icloud_folder(hidden_pth):
    command = [ROOT / "scripts" / "demo", "--zero-stage", "9"]
    done = subprocess.run(command, env=hidden_pth, capture_output=True, text=True, timeout=120)
    assert "--zero-stage: expected" in done.stdout + done.stderr


def test_every_extra_that_the_manual_names_installs_something():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for page in PAGES:
        for extra in re.findall(r"pip install '\.\[(\w+)\]'", page.read_text()):
            assert project["optional-dependencies"][extra], f"{page.name}: {extra}"
