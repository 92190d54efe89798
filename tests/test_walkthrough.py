"""The commands of docs/one-mac.md, in its order and outside the checkout."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.cluster import ROOT
from tests.support.marks import slow
from tests.support.tiny_model import write_model

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCKS = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/one-mac.md").read_text(), re.S)
DEADLINE = 900


def start(block, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with open(folder / "output", "w") as output:
        return subprocess.Popen(
            ["bash", "-e", "-c", block],
            cwd=folder,
            env=os.environ | {"PATH": path},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        )


def press_ctrl_c_after_a_report(process, folder):
    end, metrics = time.monotonic() + DEADLINE, folder / "tuned/metrics.jsonl"
    while not (metrics.exists() and metrics.read_text()):
        assert process.poll() is None and time.monotonic() < end, (folder / "output").read_text()
        time.sleep(0.005)
    process.send_signal(signal.SIGINT)


@pytest.mark.long
@pytest.mark.timeout(2 * DEADLINE)
@pytest.mark.parametrize("size", ["tiny", slow("real")])
def test_the_walkthrough_runs_to_its_end(size, tmp_path):
    model = REAL_MODEL
    if size == "tiny":
        model = write_model(tmp_path / "model", num_hidden_layers=16, max_position_embeddings=64)
    said, stopped = [], False
    for block in BLOCKS:
        stops = block.startswith("sharded_lm.lora") and not stopped
        process = start(f"{'exec ' * stops}{block.replace(REAL_MODEL, str(model))}", tmp_path)
        try:
            if stops:
                press_ctrl_c_after_a_report(process, tmp_path)
                stopped = True
            status = process.wait(DEADLINE)
        finally:
            process.kill()
        said.append((tmp_path / "output").read_text())
        assert status == 0, said[-1]

    *_, planned, first, second, sample, fused = said
    assert "on one machine" in planned and "for 12 updates" in planned
    assert "continue with --resume" in first and "resuming after iteration" in second
    rows = list(map(json.loads, (tmp_path / "tuned/metrics.jsonl").read_text().splitlines()))
    assert [row["iteration"] for row in rows] == list(range(1, 13))
    assert rows[-1]["loss"] < rows[0]["loss"] and (tmp_path / "tuned/losses.png").exists()
    texts = [text.split("==========")[1] for text in (sample, fused)]
    assert texts[0] == texts[1]
    assert size == "tiny" or "Fog is coming" in texts[0]
