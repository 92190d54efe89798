"""The data is tried before the first step, and the user is told what will be trained."""

import json

import mlx.core as mx
import pytest
from mlx_lm.tuner.datasets import CacheDataset, load_dataset
from mlx_lm.utils import load_tokenizer

from sharded_lm import lora
from sharded_lm.compat.datasets import digest_of
from sharded_lm.inputs import checks, data, options
from sharded_lm.inputs.errors import InputError
from sharded_lm.rows import trial
from sharded_lm.rows.order import Order
from sharded_lm.rows.split import load_splits
from sharded_lm.rows.summary import summary
from sharded_optim.testing import run_ranks
from tests.support.tiny_model import CONFIG, write_model

TURNS = "{% for m in messages %}{{ m.role }}\n{{ m.content }}<eos>{% endfor %}"
TOOLS = (
    "{% for m in messages %}{{ m.content }}{% for call in m.tool_calls or [] %}"
    "{{ call.function.name }}{% for pair in call.function.arguments|items %}"
    "{{ pair }}{% endfor %}{% endfor %}"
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
    return {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
    }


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
        argv = ["--data", str(tmp_path), *f"--train --batch-size 1 {flags}".split()]
        args, given, _ = options.read(argv)
        checks.settle_train_on(args, given)
        train = load_splits(args, data.read(args), tokenizer, CONFIG["vocab_size"])[0]
        drawn = {train: Order(args.seed, len(train)).drawn(args.iters * args.batch_size)}
        trial.try_rows(drawn, lambda: None)
        return args, train, "\n".join(text for _, text in summary(args, drawn))

    return tried


@pytest.fixture
def command(model, tmp_path):
    def command(rows, config="", ranks=1, more=()):
        write_rows(tmp_path, rows)
        (tmp_path / "run.yaml").write_text(config)
        places = ["--model", model, "--data", tmp_path, "-c", tmp_path / "run.yaml"]
        flags = f"--train --zero-stage 3 --num-layers -1 --batch-size {ranks}"
        argv = [*map(str, places), "--adapter-path", str(tmp_path / "out"), *flags.split(), *more]
        run_ranks(ranks, lambda _: lora.run(argv))

    return command


def test_a_token_beyond_the_embedding_is_refused_unless_it_is_cut_off(tried, tokenizer):
    tokenizer.add_tokens([f"<new{number}>" for number in range(449 - len(tokenizer._tokenizer))])
    beyond, last = tokenizer.decode([448]), tokenizer.decode([447])
    rows = [{"text": last}, {"text": LONG + beyond}]
    with pytest.raises(InputError, match=rf"^\S+train.jsonl:3: the token '{beyond}' .* 448 rows"):
        tried(rows)
    assert "cut to 4 tokens: 1" in tried(rows, "--max-seq-length 4")[2]


def test_the_summary_shows_a_row_with_its_targets_marked(tried, tmp_path):
    said = tried([chat("a" * 999, "b")], "--mask-prompt")[2]
    shown = f"user\n{'a' * 75} … {'a' * 65}<eos>assistant\n⟦b<eos>⟧"
    assert f"{tmp_path}/train.jsonl:2, with its targets in ⟦⟧: {shown}" in said


def test_an_empty_answer_gets_a_note_and_a_null_one_is_refused(tried, tmp_path):
    rows = [{"prompt": "", "completion": answer} for answer in ("b", 0, " ", "")]
    assert f"empty reply: 2, first {tmp_path}/train.jsonl:4." in tried(rows)[2]
    for field in ("prompt", "completion"):
        with pytest.raises(InputError, match=rf"train.jsonl:6: '{field}' is null"):
            tried([*rows, rows[0] | {field: None}])


def test_an_unknown_role_gets_one_warning(tried):
    rows = [{"messages": [{"role": role, "content": "a"}]} for role in ("model", "human", "gpt")]
    with pytest.warns(RuntimeWarning, match=r"train.jsonl:3 has the role 'human'") as caught:
        tried(rows)
    assert len(caught) == 1


def test_masked_earlier_replies_get_a_note(tried):
    rows = [chat("a", "b"), chat("a", "b", "c", "d")]
    assert "earlier replies: 1, first " in (said := tried(rows, "--mask-prompt")[2])
    assert "train.jsonl:3. Only the last is trained. For all of them, set train_on: replies" in said
    assert "earlier replies" not in tried(rows)[2]


def test_a_templates_own_error_is_passed_on(tried):
    rows = [{"messages": [{"role": "system", "content": "a"}, calling({})]}]
    with pytest.raises(InputError, match=r"^\S+train.jsonl:2: .*no system role"):
        tried(rows, template=TOOLS)


def test_only_the_first_ten_bad_rows_are_named(tried):
    with pytest.raises(InputError) as caught:
        tried([{"text": "a"}] + [{"text": 1}] * 30)
    assert len(caught.value.problems) == 11


def test_the_summary_counts_the_rows_own_tokens_and_the_digest_is_the_releases(
    tried, tokenizer, tmp_path
):
    rows = [chat(LONG[: 6 * n], LONG[n:]) for n in range(1, 10)]
    args, ours, said = tried(rows, "--mask-prompt --batch-size 2 --max-seq-length 45")
    (tmp_path / "train.jsonl").write_text((tmp_path / "train.jsonl").read_text().lstrip())
    stocks = CacheDataset(load_dataset(args, tokenizer)[0])
    assert ours.digest() == digest_of(stocks, 45)
    targets = sum(max(0, min(len(stocks[i][0]), 45) - stocks[i][1]) for i in range(9))
    assert f"train.jsonl: draws 9 of 9 rows, with {targets} targets" in said
    assert "rows that are cut to 45 tokens" in said


def test_a_short_run_tokenizes_only_what_it_draws_and_only_once(tried, tokenizer):
    calls, encode = [], tokenizer.encode
    tokenizer.encode = lambda text, **k: calls.append(text) or encode(text, **k)
    _, split, said = tried([{"text": f"row {n}"} for n in range(500)], "--iters 5")
    assert "never drawn: 495. One epoch takes 500 iterations" in said
    assert [split[row] for row in Order(0, 500).rows(0, 5)]
    assert sum(text.startswith("row") for text in calls) == 6  # A file's first is always tried.
    assert split[0].sequences[0].tokens.itemsize == 4


def test_a_bad_row_that_was_not_foreseen_is_still_named(tried):
    """As after a resume with another seed."""
    with pytest.warns(RuntimeWarning, match="never draws"):
        _, split, _ = tried([{"text": "a"}, {"text": 1}], "--iters 1")
    with pytest.raises(InputError, match=r"train.jsonl:3: 'text' is not a string"):
        split[1]


def test_rows_of_a_hub_dataset_are_tried_too(tokenizer, monkeypatch):
    def load(args, tokenizer):
        return data.create_dataset([{"text": "a"}, {"text": None}], tokenizer, args), [], []

    monkeypatch.setattr(data, "load_dataset", load)
    train = load_splits(options.parse(["--train"]), None, tokenizer, 448)[0]
    with pytest.raises(InputError, match=r"^row 2 of the train split: "):
        trial.try_rows({train: [0, 1]}, lambda: None)


@pytest.mark.parametrize("bits", [None, 8])
def test_a_stop_token_that_a_frozen_head_never_learnt_is_refused(bits, command, tmp_path):
    quantization = {"quantization": {"group_size": 32, "bits": bits}} if bits else {}
    folder = write_model(tmp_path / "base", tie_word_embeddings=False, **quantization)
    weights = mx.load(str(folder / "model.safetensors"))
    for name in [name for name in weights if name.startswith("lm_head")]:
        weights[name][0] = weights[name][447]
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    with pytest.raises(InputError, match=r"never learnt the token '<eos>'.*--trainable"):
        command([{"text": "a"}], "iters: 1", more=["--model", str(folder)])
    fix = "lora_parameters: {keys: [lm_head]}" if bits else "trainable: lm_head"
    command([{"text": "a"}], f"iters: 1\n{fix}", more=["--model", str(folder)])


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
