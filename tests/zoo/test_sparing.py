"""Padding, shared prefixes, the head at targets, some recomputing and kept outputs, together.

The whole table: `pytest tests/zoo/test_sparing.py -m "slow or not slow"`.
"""

import json

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.tuner.lora import LoRALinear

from sharded_lm import lora, plan
from sharded_lm.compat.known import NOT_CAUSAL
from sharded_lm.inputs.errors import InputError
from sharded_lm.planning import auto
from sharded_lm.planning.planner import Planner
from sharded_lm.rows import sizes
from sharded_lm.rows.sequence import Row, Sequence
from sharded_lm.rows.split import Split
from sharded_lm.training import plot
from sharded_optim.gather import distinct
from tests.lm.test_combinations import ASSISTANT, FIRST_WORD, TEMPLATE, USER
from tests.support import textbook
from tests.support.marks import slow
from tests.support.parity import assert_same_weights, read_files
from tests.zoo.configs import NO_LORA, VOCAB_SIZE
from tests.zoo.folders import write_zoo_model
from tests.zoo.test_architectures import EAGER_ONLY, TRAINABLE

USUAL = {"llama", "qwen3_5", "gpt_oss"}
# transformers refuses gear's config, so mlx-lm cannot load its tokenizer.
NAMES = [name for name in TRAINABLE if name not in {*EAGER_ONLY, *NOT_CAUSAL, "gear"}]


def write_rows(folder):
    """Two groups that each share a prompt's start, with answers of unlike lengths."""
    rng, lines, rows = np.random.default_rng(0), [], []
    starts = rng.integers(FIRST_WORD, VOCAB_SIZE, (2, 40)).tolist()
    for number, length in enumerate((3, 50, 9, 20)):
        prompt = starts[number % 2] + rng.integers(FIRST_WORD, VOCAB_SIZE, number).tolist()
        answer = rng.integers(FIRST_WORD, VOCAB_SIZE, length).tolist()
        texts = (" ".join(f"w{word}" for word in words) for words in (prompt, answer))
        lines.append(json.dumps(dict(zip(("prompt", "completion"), texts))) + "\n")
        given = [USER, *prompt, 0, ASSISTANT]
        rows.append(([*given, *answer, 0], [False] * len(given) + [True] * (length + 1)))
    (folder / "train.jsonl").write_text("".join(lines))
    return rows


@pytest.fixture(autouse=True)
def sparing_all(monkeypatch):
    """Plans in this process, and spares whatever can be, whether or not that would be faster."""

    def choose(_, question, *__):
        args = plan.parse(choose.argv)
        planner = Planner(args, question[1])
        lower = planner.traces.skippable_blocks
        choice = auto.asdict(planner.choose(choose.stages))
        return choice | {"lower_blocks": lower, "kept_load": 1.5 * choice["loads"][0]}

    choose.stages = [1, 2]
    monkeypatch.setattr(auto, "_ask_child", choose)
    monkeypatch.setattr(auto, "_start_child", object)
    monkeypatch.setattr(auto, "_measure", lambda *_: ([], 0))
    monkeypatch.setitem(sizes._PRICE_OF_A_PASS, mx.default_device().type, 10**6)
    monkeypatch.setattr(plot, "draw", lambda *_: None)
    mx.disable_compile()  # Compiling would take most of the time.
    return choose


@pytest.fixture(autouse=True)
def begun_adapters(monkeypatch):
    """From zeros, `lora_a` would move by little more than its own rounding."""
    init = LoRALinear.__init__

    def begun(adapter, *args, **keywords):
        init(adapter, *args, **keywords)
        adapter.lora_b = 0.01 * mx.random.normal(adapter.lora_b.shape)

    monkeypatch.setattr(LoRALinear, "__init__", begun)


def assert_equals_the_textbook(name, folder, planner, more=""):
    blocks = len(write_zoo_model(folder, name, template=TEMPLATE).layers)
    kind = "full" if name in NO_LORA else "lora"
    flags = f"--model {folder} --data {folder} --adapter-path {folder / 'out'} --train --iters 2"
    flags += f" --fine-tune-type {kind} --num-layers {max(1, blocks - 1)} --mask-prompt"
    flags += f" --optimizer sgd --learning-rate 0.02 --keep-checkpoints 0 {more}"
    rows, planner.argv = write_rows(folder), [*flags.split(), "--ranks", "1"]
    start, want, _ = textbook.command(flags.split(), rows)
    with pytest.MonkeyPatch.context() as patch:
        # For some architectures transformers would put a tokenizer of its own in the place of ours.
        patch.setattr(Split, "_tokenize", lambda _, n: Row.cut([Sequence.of(*rows[n])], 2048))
        lora.run(flags.split())
    assert_same_weights(read_files(folder / "out")["adapters.safetensors"][1], want, start)


@pytest.mark.parametrize("name", [n if n in USUAL else slow(n) for n in NAMES])
def test_architecture_equals_the_textbook(name, tmp_path, sparing_all, capsys, record_property):
    assert_equals_the_textbook(name, tmp_path, sparing_all)
    said = capsys.readouterr().out
    if name in USUAL:
        assert "repeated another row's start" in said and "outputs were reused" in said
    if "repeated another row's start" not in said:
        record_property("compatibility", ["Padding and prefixes", name, "computed in full"])


@pytest.mark.parametrize("name", [n if n == "llama" else slow(n) for n in sorted(USUAL)])
def test_behind_proxies_too(name, tmp_path, sparing_all, capsys):
    sparing_all.stages = [2]
    assert_equals_the_textbook(name, tmp_path, sparing_all)
    assert "stage 2 is the fastest" in capsys.readouterr().out


@pytest.mark.parametrize("name", sorted(NOT_CAUSAL))
def test_an_architecture_that_sees_later_tokens_is_refused(name, tmp_path):
    model = write_zoo_model(tmp_path, name, template=TEMPLATE)
    one, other = (model(mx.array([[5, 6, last]]))[0, 0, :9] for last in (7, 8))
    assert not mx.allclose(one, other)
    write_rows(tmp_path)
    flags = f"--model {tmp_path} --data {tmp_path} --adapter-path {tmp_path} --train --zero-stage 2"
    with pytest.raises(InputError, match="lets each token see later ones"):
        lora.run(flags.split())


@pytest.mark.parametrize("tile", [200, 32])
def test_in_tiles_of_several_rows_and_of_a_part_of_one(tile, tmp_path, sparing_all):
    assert_equals_the_textbook("llama", tmp_path, sparing_all, f"--tile-tokens {tile}")


def test_the_comparison_notices_a_repeat_whose_gradient_is_lost(tmp_path, sparing_all, monkeypatch):
    def spread(self, x):
        return distinct._moved(x, self.sources, self.places[None])

    monkeypatch.setattr(distinct.Distinct, "spread", spread)
    with pytest.raises(AssertionError, match="off by"):
        assert_equals_the_textbook("llama", tmp_path, sparing_all)
