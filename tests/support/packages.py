"""Other people's trainers, installed on first use beside the environment and not into it."""

import contextlib
import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.cluster import ROOT

CACHE = ROOT / ".pytest_cache" / "packages"


def installed(*pins):
    """A folder for PYTHONPATH that holds exactly `pins`, without their dependencies."""
    folder = CACHE / hashlib.sha256(repr((pins, sys.version)).encode()).hexdigest()[:12]
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            target = Path(scratch, "site")
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
            subprocess.run([*pip, "--target", target, *pins], check=True, timeout=300)
            with contextlib.suppress(OSError):  # Another test process was quicker.
                target.rename(folder)
    return str(folder)
