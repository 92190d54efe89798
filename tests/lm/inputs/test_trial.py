"""The data is tried before the first step, and the user is told what will be trained."""

import json

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.tuner import trainer
from mlx_lm.tuner.datasets import CacheDataset, load_dataset
from mlx_lm.utils import load_tokenizer

from sharded_lm import lora
from sharded_lm.compat.datasets import digest_of
from sharded_lm.inputs import data, trial
from sharded_lm.inputs.errors import InputError
from sharded_lm.inputs.options import parse
from sharded_lm.inputs.summary import summary
from sharded_optim.testing import run_ranks
from tests.support.tiny_model import CONFIG, write_model

TURNS = "{% for m in messages %}{{ m.role }}\n{{ m.content }}<eos>{% endfor %}"
TOOLS = (
    "{% for m in messages %}{{ m.content }}{% for call in m.tool_calls or [] %}"
    "{% for pair in call.function.arguments|items %}{{ pair }}{% endfor %}{% endfor %}"
    "{{ raise_exception('no system role') if m.role == 'system' }}<eos>{% endfor %}"
)
LONG = "Fog is coming over the harbour and the amber lamp is lit."


def opening(words):
    """A template whose generation prompt ends in `words`."""
    return TURNS + "{% if add_generation_prompt %}assistant\n" + words + "{% endif %}"


def chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, texts)]}


def calling(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"arguments": arguments}}]}


def write_rows(folder, rows):
    """After a blank line, so that a row's line is its index plus 2."""
    (folder / "train.jsonl").write_text("".join("\n" + json.dumps(row) for row in rows))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


@pytest.fixture
def tokenizer(model):
    return load_tokenizer(model)


@pytest.fixture
def tried(tokenizer, tmp_path):
    """Tries the rows, and returns the options, the training set and the summary's text."""

    def tried(rows, flags="", template=None):
        write_rows(tmp_path, rows)
        tokenizer.chat_template = template or opening("")
        args = parse(["--data", str(tmp_path), *f"--train --batch-size 1 {flags}".split()])
        splits = trial.load_splits(args, data.read(args), tokenizer, CONFIG["vocab_size"])
        draws = trial.try_rows(args, splits, lambda: None)
        return args, splits[0], "\n".join(text for _, text in summary(args, splits, draws))

    return tried


@pytest.fixture
def command(model, tmp_path):
    def command(rows, config="", ranks=1):
        write_rows(tmp_path, rows)
        (tmp_path / "run.yaml").write_text(config)
        places = ["--model", model, "--data", tmp_path, "-c", tmp_path / "run.yaml"]
        flags = f"--train --zero-stage 3 --num-layers -1 --batch-size {ranks}"
        argv = [*map(str, places), "--adapter-path", str(tmp_path / "out"), *flags.split()]
        run_ranks(ranks, lambda _: lora.run(argv))

    return command


def test_a_token_beyond_the_embedding_is_refused_unless_it_is_cut_off(tried, tokenizer):
    tokenizer.add_tokens([f"<new{number}>" for number in range(449 - len(tokenizer._tokenizer))])
    beyond, last = tokenizer.decode([448]), tokenizer.decode([447])
    rows = [{"text": last}, {"text": LONG + beyond}]
    with pytest.raises(InputError, match=rf"^\S+train.jsonl:3: the token '{beyond}' .* 448 rows"):
        tried(rows)
    assert "cut to 4 tokens: 1" in tried(rows, "--max-seq-length 4")[2]


@pytest.mark.parametrize("answer", ["7", "e", "<think>x</think>7"])
def test_a_mask_that_hides_the_whole_answer_is_refused(tried, answer):
    template = opening("((").replace("m.content", "m.content.split('</think>')[-1]")
    with pytest.raises(InputError, match=r"^\S+jsonl:3: mask_prompt would hide the whole answer"):
        tried([chat("a", LONG), chat("a", answer)], "--mask-prompt", template)


@pytest.mark.parametrize("answer", [LONG, "\u9727"], ids=["words", "one character of three bytes"])
def test_a_mask_that_hides_the_start_of_the_answer_gets_a_note(tried, answer):
    said = tried([chat("a", answer)], "--mask-prompt", opening("("))[2]
    assert "hides the start of the answer: 1, first " in said


@pytest.mark.parametrize(
    "template",
    [opening(""), TURNS, opening("(((").replace("{{ m.content }}", "[[[[[{{ m.content }}")],
    ids=["a prefix", "no generation prompt", "differs before the answer"],
)
def test_a_mask_that_spares_the_answer_is_no_fault(tried, template):
    assert "hides" not in tried([chat("7", "7"), chat("a", "")], "--mask-prompt", template)[2]


@pytest.mark.parametrize(
    "rows",
    [
        [{"messages": [calling({})]}, chat("", "b"), chat("a", None), chat("a", " ")],
        [{"prompt": "", "completion": answer} for answer in ("b", 0, None, "")],
    ],
)
def test_an_answer_that_is_not_there_gets_a_note(tried, rows, tmp_path):
    assert f"empty or null: 2, first {tmp_path}/train.jsonl:4." in tried(rows)[2]


def test_an_unknown_role_gets_one_warning(tried):
    rows = [{"messages": [{"role": role, "content": "a"}]} for role in ("model", "user ", "gpt")]
    with pytest.warns(RuntimeWarning, match=r"train.jsonl:3 has the role 'user '") as caught:
        tried(rows)
    assert len(caught) == 1


def test_masked_earlier_replies_get_a_note(tried):
    rows = [chat("a", "b"), chat("a", "b", "c", "d")]
    assert "earlier replies: 1, first " in (said := tried(rows, "--mask-prompt")[2])
    assert "train.jsonl:3. Only the last message is trained" in said
    assert "replies" not in tried(rows)[2]


@pytest.mark.parametrize(
    ("messages", "blamed"),
    [
        ([calling("{}") | {"content": "a"}], "the 'arguments' of a tool call in message 1"),
        ([calling({}), calling("{}"), calling("{}")], "'arguments' of a tool call in message 2"),
        ([{"role": "system", "content": "a"}, calling({})], "no system role"),
    ],
)
def test_the_field_at_fault_is_the_one_blamed(tried, messages, blamed):
    rows = [{"messages": [calling({"a": 1})]}, {"messages": messages}]
    with pytest.raises(InputError, match=rf"^\S+train.jsonl:3: .*{blamed}") as caught:
        tried(rows, template=TOOLS)
    assert "content" not in str(caught.value)


def test_arguments_as_text_are_trained_where_the_template_takes_them(tried):
    template = TOOLS.replace("|items", "")
    assert "1 of 1 rows" in tried([{"messages": [calling("{}")]}], template=template)[2]


def test_only_the_first_ten_bad_rows_are_named(tried):
    with pytest.raises(InputError) as caught:
        tried([{"text": "a"}] + [{"text": 1}] * 30)
    assert len(caught.value.problems) == 11


def test_batches_digest_and_targets_are_stocks(tried, tokenizer, tmp_path):
    rows = [chat(LONG[: 6 * n], LONG[n:]) | dict.fromkeys("xy"[: n % 3]) for n in range(1, 10)]
    args, ours, said = tried(rows, "--mask-prompt --batch-size 2 --max-seq-length 45")
    (tmp_path / "train.jsonl").write_text((tmp_path / "train.jsonl").read_text().lstrip())
    stocks = CacheDataset(load_dataset(args, tokenizer)[0])
    got, want = (list(trainer.iterate_batches(split, 2, 45, seed=1)) for split in (ours, stocks))
    assert [[a.tolist() for a in b] for b in got] == [[a.tolist() for a in b] for b in want]
    assert digest_of(ours, 60) == digest_of(stocks, 60)

    def model(tokens):
        return mx.zeros((*tokens.shape, CONFIG["vocab_size"]))

    targets = sum(trainer.default_loss(model, *batch)[1].item() for batch in want)
    assert f"train.jsonl: draws 8 of 9 rows, with {targets} targets" in said
    assert "rows that are cut to 45 tokens" in said
    # Sorted by their number of fields, the last is the eighth.
    assert f"do not fill a batch of 2: 1, first {tmp_path}/train.jsonl:9." in said


def test_a_short_run_tokenizes_only_what_it_draws_and_only_once(tried, tokenizer):
    calls, encode = [], tokenizer.encode
    tokenizer.encode = lambda text: calls.append(text) or encode(text)
    np.random.seed(0)
    _, split, said = tried([{"text": f"row {n}"} for n in range(500)], "--iters 5")
    assert "never drawn: 495. One pass takes 500 iterations" in said
    assert len(calls) == 6  # A file's first row is always tried.
    for _ in zip(range(5), trainer.iterate_batches(split, 1, 32, loop=True)):
        assert len(calls) == 6
    assert split[0][0].itemsize == 4


def test_a_bad_row_that_was_not_foreseen_is_still_named(tried):
    """As after a resume with another seed."""
    np.random.seed(1)
    with pytest.warns(RuntimeWarning, match="never draws"):
        _, split, _ = tried([{"text": "a"}, {"text": 1}], "--iters 1")
    with pytest.raises(InputError, match=r"train.jsonl:3: 'text' is not a string"):
        split[1]


def test_rows_of_a_hub_dataset_are_tried_too(tokenizer, monkeypatch):
    def load(args, watched):
        return data.create_dataset([{"text": "a"}, {"text": None}], watched, args), [], []

    monkeypatch.setattr(data, "load_dataset", load)
    args = parse(["--train", "--batch-size", "1"])
    with pytest.raises(InputError, match=r"^row 2 of the train split: "):
        trial.try_rows(args, trial.load_splits(args, None, tokenizer, 448), lambda: None)


def test_every_rank_refuses_before_the_first_step(command, tmp_path):
    with pytest.raises(InputError, match=r"train.jsonl:7: "):
        command([{"text": "a"}] * 5 + [{"text": 1}], "iters: 3", ranks=2)
    assert list((tmp_path / "out").glob("*.json*")) == []


@pytest.mark.parametrize("steps", [4, 2])
def test_a_schedule_that_counts_iterations_gets_a_note(command, tmp_path, capsys, steps):
    schedule = f"lr_schedule: {{name: linear_schedule, arguments: [0.5, 0.1, {steps}]}}"
    command([{"text": "a"}], f"iters: 4\ngrad_accumulation_steps: 2\n{schedule}")
    said = capsys.readouterr().out
    assert "train.jsonl: draws 1 of 1 rows" in said
    if steps == 2:
        assert "lr_schedule" not in said
    else:
        assert "4 iterations make only 2, so the rate ends at 0.4." in said
        last = json.loads((tmp_path / "out/metrics.jsonl").read_text().splitlines()[-1])
        assert last["learning_rate"] == pytest.approx(0.4)


def test_a_key_that_names_no_layer_gets_a_note(command, capsys):
    keys = "[self_attn.q_proj, q_proj, model.layers.0.mlp.up_proj, mlp.no_proj]"
    command([{"text": "a"}], f"iters: 1\nlora_parameters: {{keys: {keys}}}")
    assert "no adapter was made for q_proj, mlp.no_proj, as" in capsys.readouterr().out
