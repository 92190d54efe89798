"""Every architecture is planned by the command, which cuts the modules that a run cuts.

The whole table: `pytest tests/zoo/test_plans.py -m "slow or not slow"`.
"""

import json

import mlx.core as mx
import pytest

from sharded_lm import lora, plan
from sharded_lm.planning import report
from sharded_lm.rows.sequence import Row, Sequence
from sharded_lm.rows.split import Split
from sharded_lm.training import plot
from sharded_optim.gather.tiles.positions import Positions
from tests.support.marks import slow
from tests.zoo.configs import NO_LORA
from tests.zoo.folders import write_zoo_model
from tests.zoo.test_sparing import NAMES

TOKENS = 80


@pytest.mark.filterwarnings("ignore:Despite tile_tokens", "ignore:.*plain loss")
@pytest.mark.parametrize("name", [n if n == "qwen3_5" else slow(n) for n in NAMES])
def test_architecture_is_planned_with_rows_longer_than_a_tile(name, tmp_path, monkeypatch, capsys):
    cut, tiled = set(), Positions._tiled

    def noting(positions, kind, *given):
        if (out := tiled(positions, kind, *given)) is not None:
            cut.add(kind.__name__)
        return out

    row = Row.cut([Sequence.after([5 + n % 50 for n in range(TOKENS)], 0)], TOKENS)
    monkeypatch.setattr(Split, "_tokenize", lambda *_: row)
    monkeypatch.setattr(Positions, "_tiled", noting)
    monkeypatch.setattr(plot, "draw", lambda *_: None)
    # That search would try longer rows, which a run of this data does not have.
    monkeypatch.setattr(report, "longest_row", lambda _: TOKENS)
    write_zoo_model(tmp_path, name)
    (tmp_path / "train.jsonl").write_text('{"text": "w5"}')
    flags = f"--model {tmp_path} --data {tmp_path} --batch-size 1 --num-layers -1 --iters 1"
    flags += f" --tile-tokens 48 --fine-tune-type {'full' if name in NO_LORA else 'lora'}"
    plan.main(f"{flags} --ranks 1 --tflops 4 --json".split())
    advice = json.loads(capsys.readouterr().out)["advice"]
    assert advice["peak_bytes"] > 0 < advice["seconds_per_update"]

    planned = set(cut)
    cut.clear()
    mx.disable_compile()
    lora.run(f"{flags} --train --zero-stage 2 --adapter-path {tmp_path / 'out'}".split())
    assert cut == planned
