"""Runs one function of the tests as a rank: `python -m tests.support.rank module:name JSON`."""

import json
import pkgutil
import sys
from pathlib import Path

if __name__ == "__main__":
    result = pkgutil.resolve_name(sys.argv[1])(*json.loads(sys.argv[2]))
    Path("result.json").write_text(json.dumps(result))
