"""Ranks share this machine's cores, so they should not spin while they wait for each other."""

import os
import shutil
import subprocess
import sys

from tests.support.cluster import ROOT


def preload_in_ranks(folder):
    if sys.platform != "linux" or not shutil.which("g++"):
        return
    source, library = ROOT / "examples/benchmarks/sleeper.cpp", folder / "sleeper.so"
    subprocess.run(["g++", "-shared", "-fPIC", source, "-o", library], check=True)
    os.environ["LD_PRELOAD"] = f"{library} {os.environ.get('LD_PRELOAD', '')}"
