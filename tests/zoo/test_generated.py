"""With every layer on the disk, each architecture gives mlx-lm's probabilities, bit for bit.

The whole table: `pytest tests/zoo/test_generated.py -m "slow or not slow"`.
"""

from contextlib import ExitStack

import mlx.core as mx
import mlx_lm
import pytest

from sharded_lm.generating import budget
from sharded_lm.generating.session import Session
from tests.support.marks import slow
from tests.zoo.configs import CONFIGS
from tests.zoo.folders import write_zoo_model

BY_DEFAULT = {"deepseek_v3", "gpt_oss", "llama4_text", "mamba"}
# mlx-lm itself cannot load these from a folder, or cannot run them without Metal.
NO_BASE = {"bitnet", "gear", "muse_spark", "olmo"}
CASES = [name if name in BY_DEFAULT else slow(name) for name in CONFIGS if name not in NO_BASE]
OPTIONS = {"max_tokens": 2, "prefill_step_size": 34, "quantized_kv_start": 0, "kv_group_size": 64}
OPTIONS |= dict.fromkeys(["max_kv_size", "prompt_cache", "kv_bits"])
PROMPT = [3 + 7 * i % 59 for i in range(40)]


def probabilities(load, generate, folder):
    seen = []

    def sampler(logprobs):
        seen.append(logprobs)
        return mx.argmax(logprobs[..., 1:64], axis=-1) + 1  # Never the end of the text.

    generate(*load(str(folder)), PROMPT, sampler=sampler, **OPTIONS)
    return mx.concatenate(seen)


@pytest.mark.parametrize("name", CASES)
def test_probabilities_equal_stock(name, tmp_path, monkeypatch, capsys):
    write_zoo_model(tmp_path, name)
    theirs = probabilities(mlx_lm.load, mlx_lm.generate, tmp_path)
    monkeypatch.setattr(budget, "choose", lambda costs, room: set())
    with ExitStack() as cleanup:
        session = Session(10**9, cleanup)
        ours = probabilities(session.load, session.generate, tmp_path)
    assert "Each token reads" in capsys.readouterr().err
    assert mx.array_equal(ours, theirs)
