"""On Linux, MLX calls g++ for each compiled kernel, and spends most of that on one header."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import mlx.core as mx

HEADER = "mlx/backend/cpu/compiled_preamble.h"


def precompile_header():
    """Put a precompiled header beside the kernels' sources, where g++ looks first."""
    include = Path(mx.__file__).parent / "include"
    default = Path(tempfile.gettempdir(), "mlx", mx.__version__, "cpu")
    target = Path(os.environ.setdefault("MLX_CPU_CACHE_DIR", str(default)), f"{HEADER}.gch")
    if sys.platform != "linux" or target.exists() or not shutil.which("g++"):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_suffix(f".{os.getpid()}")
    flags = ["-std=c++17", "-O3", "-fPIC", "-w", "-I", include, "-x", "c++-header"]
    if subprocess.run(["g++", *flags, include / HEADER, "-o", partial]).returncode == 0:
        partial.replace(target)
