import json
import os
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx_lm.tuner.datasets import load_dataset

from sharded_lm.inputs import data, jsonl
from sharded_lm.inputs.options import InputError, parse
from sharded_lm.rows import trial
from sharded_lm.rows.order import Order
from sharded_lm.rows.split import load_splits

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

EXAMPLES = Path(__file__).parents[3] / "examples" / "data"
TEXT = {"text": "caf\xe9"}
PAIR = {"prompt": "a", "completion": "b"}
CHAT = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}


class Tokenizer:
    eos_token_id, eos_token_ids = 0, (0,)

    def encode(self, text, **_):
        return list(text.encode())

    def decode(self, tokens):
        return bytes(tokens).decode(errors="replace")

    def apply_chat_template(self, messages, tools=None, tokenize=True, **_):
        text = repr(tools) + "".join(f"{m['role']}{m.get('content')}\0" for m in messages)
        return self.encode(text) if tokenize else text


def options(folder, **changes):
    args = parse(["--train", "--batch-size", "1", "--data", str(folder)])
    vars(args).update(changes)
    return args


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def load(args, tokenizer=None):
    splits = load_splits(args, data.read(args), tokenizer or Tokenizer(), 256)
    drawn = {split: Order(args.seed, len(split)).drawn(args.iters) for split in splits}
    trial.try_rows(drawn, lambda: None)
    return splits


def message(args):
    with pytest.raises(InputError) as caught:
        load(args)
    assert len(str(caught.value).splitlines()) == 1
    return str(caught.value)


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")

    def write(train, valid=None, test=None, /, **changes):
        for split, content in zip(data.SPLITS, (train, valid, test)):
            path = folder / f"{split}.jsonl"
            path.unlink(missing_ok=True)
            if content is not None:
                path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return options(folder, **changes)

    return write


@pytest.fixture
def with_datasets_package(monkeypatch):
    monkeypatch.setattr(data.importlib.util, "find_spec", lambda name: object())


def test_the_example_data_is_valid_and_its_splits_are_disjoint():
    records = data.read(options(EXAMPLES, test=True, batch_size=8))
    splits = (records.train, records.valid, records.test)
    assert [len(rows) for rows in splits] == [64, 8, 8]
    assert len({row["text"] for rows in splits for row in rows}) == 80


@pytest.mark.parametrize(
    ("row", "changes"),
    [
        (TEXT, {}),
        (PAIR, {}),
        (CHAT, {"mask_prompt": True}),
        (PAIR | TEXT, {}),
        ({"body": "a"}, {"text_feature": "body"}),
        ({"q": "", "a": "b"}, {"prompt_feature": "q", "completion_feature": "a"}),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": "1"}]}], "tools": [{}]}, {}),
    ],
)
def test_datasets_equal_mlx_lms(write, row, changes):
    args = write(lines(row, row), None, lines(row), test=True, **changes)
    ours, theirs = (
        [(type(split), [split.process(row) for row in split]) for split in splits]
        for splits in (
            data.datasets(args, data.read(args), Tokenizer()),
            load_dataset(args, Tokenizer()),
        )
    )
    assert ours == theirs
    assert [len(rows) for _, rows in ours] == [2, 0, 1]


@pytest.mark.parametrize(
    ("first", "broken", "expected"),
    [
        (TEXT, '{"text": "a"', "not valid JSON"),
        (TEXT, '{"text": "a"},', "one JSON object on each line"),
        (TEXT, "# A note", "comments"),
        (TEXT, "{'text': 'a'}", "column 2"),
        (TEXT, b'{"text": "caf\xe9"}', "not valid UTF-8"),
        (TEXT, '["a"]', "not a JSON object"),
        (TEXT, '{"txt": "a"}', "'text' is missing (found 'txt')"),
        (TEXT, '{"text": 3}', "'text' is not a string"),
        (TEXT, '{"text": ""}', "empty"),
        (TEXT, '{"text": "\\ud83d"}', "half of a character"),
        (TEXT, '{"n": ' + "9" * 5000 + "}", "too many digits"),
        (TEXT, '{"n": ' + "[" * 100 + "]" * 100 + "}", "limit of 100 levels"),
        (TEXT, "[" * 100_000, "limit of 100 levels"),
        (PAIR, '{"prompt": "a"}', "'completion' is missing"),
        (PAIR, '{"prompt": "a", "completion": null}', "'completion' is null"),
        (PAIR, '{"prompt": "a", "completion": "b", "tools": "c"}', "'tools' is not a list"),
        (CHAT, '{"messages": []}', "not a list of messages"),
        (CHAT, '{"messages": [{"from": "human"}]}', "message 1 has no 'role'"),
        (CHAT, '{"messages": [{"role": "user"}]}', "message 1 is null or has no content"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_broken_line_gives_its_file_and_number(write, first, broken, expected):
    broken = broken if isinstance(broken, bytes) else broken.encode()
    found = message(write(lines(first), lines(first).encode() + b"\r\n" + broken + b"\n"))
    assert "valid.jsonl:3: " in found
    assert expected in found


def test_a_broken_row_is_an_error_only_if_the_run_would_draw_it(write):
    content, verdicts = lines(*[TEXT] * 5, {"txt": "a"}), []
    for seed in range(8):
        if drawn := 5 in np.random.default_rng([seed, 0]).permutation(6)[:3]:
            assert "train.jsonl:6" in message(write(content, iters=3, seed=seed))
        else:
            with pytest.warns(RuntimeWarning, match=r"never draws: 1.*train.jsonl:6"):
                load(write(content, iters=3, seed=seed))
        verdicts.append(drawn)
    assert set(verdicts) == {True, False}


def test_a_split_that_the_run_does_not_use_is_not_read(write):
    assert data.read(write(lines(TEXT), None, "{broken")).test == []
    assert data.read(write("{broken", "{broken", lines(TEXT), train=False, test=True)).test


def test_letter_case_of_files_and_fields_does_not_matter(tmp_path):
    loud = {"Messages": [{"ROLE": m["role"], "Content": m["content"]} for m in CHAT["messages"]]}
    (tmp_path / "Train.JSONL").write_text(lines(loud, CHAT))
    assert data.read(options(tmp_path)).train == [CHAT, CHAT]
    (tmp_path / "Train.JSONL").write_text(lines({"TEXT": "a", "Text": "b"}))
    assert "found 'TEXT', 'Text'" in message(options(tmp_path))
    (tmp_path / "Train.JSONL").write_text(lines(CHAT).replace("user", "User"))
    (sequence,) = load(options(tmp_path))[0][0].sequences
    assert b"usera" in bytes(sequence.tokens.tolist())


@pytest.mark.parametrize("indent", [None, 2])
def test_a_file_that_is_one_json_array_is_told_so(write, indent):
    assert ":1: the file holds a JSON array" in message(write(json.dumps([TEXT], indent=indent)))


def test_checking_does_work_in_proportion_to_the_rows(write):
    def cost(rows):
        args, calls = write(lines(*[CHAT, {"messages": CHAT["messages"][:1]}] * rows)), [0]
        tracemalloc.start()
        sys.setprofile(lambda *_: calls.__setitem__(0, calls[0] + 1))
        try:
            load(args)
            return calls[0], tracemalloc.get_traced_memory()[1]
        finally:
            sys.setprofile(None)
            tracemalloc.stop()

    assert all(large <= 10.2 * small for small, large in zip(cost(200), cost(2000)))


def test_a_cut_utf16_file_gives_the_line(write):
    assert ":2: not valid UTF-16" in message(write(lines(TEXT, TEXT).encode("utf-16")[:-3]))


def test_an_unknown_format_lists_the_known_ones(write):
    assert "'messages', or 'text', found 'input'" in message(write(lines({"input": "a"})))


def test_masking_needs_a_prompt(write):
    assert "drop mask_prompt" in message(write(lines(TEXT), train_on="last_reply"))
    alone = {"messages": CHAT["messages"][:1]}
    assert "drop mask_prompt" in message(write(lines(alone), train_on="replies"))


def test_only_at_stage_zero_must_the_splits_in_use_fill_a_batch(write):
    one, two, stock = lines(TEXT), lines(TEXT, TEXT), {"batch_size": 2, "zero_stage": 0}
    assert data.read(write(one, one, one, batch_size=2, test=True)).test == [TEXT]
    assert "train.jsonl: at stage 0 a batch needs 2 rows" in message(write(one, **stock))
    assert "valid.jsonl: at stage 0 a batch needs 2 rows" in message(write(two, one, **stock))
    assert "test.jsonl: at stage 0" in message(write(two, two, one, **stock, test=True))
    assert data.read(write(two, one, one, **stock, val_batches=0)).valid == [TEXT]
    assert data.read(write(two, "\n", batch_size=2)).valid == []


def test_a_split_in_use_must_exist(write):
    assert "train.jsonl: no such file" in message(write(None, lines(TEXT)))
    assert "train.jsonl: the file has no rows" in message(write("\n"))
    assert "drop --test" in message(write(lines(TEXT), test=True))


def test_a_misnamed_file_is_pointed_out(tmp_path):
    (tmp_path / "train.json").write_text(lines(TEXT))
    assert "rename train.json" in message(options(tmp_path))
    assert "name the folder" in message(options(tmp_path / "train.json"))


@pytest.mark.parametrize(
    "name", ["dta", "./a", "../a", "/a/b", "a/b/c", "a/b/", "here/dta", "a/b.jsonl"]
)
def test_a_missing_folder_is_not_taken_for_a_hub_dataset(tmp_path, monkeypatch, name):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path)
    assert "there is no folder" in message(options(name))


@pytest.mark.usefixtures("with_datasets_package")
def test_hub_datasets_are_left_to_mlx_lm(monkeypatch):
    assert data.read(options("owner/name")) is None
    args = options(EXAMPLES, hf_dataset={"path": "owner/name"})
    assert data.read(args) is None
    monkeypatch.setattr(data, "load_dataset", lambda args, _: (args.hf_dataset.pop("path"), [], []))
    assert data.datasets(args, None, Tokenizer()) == ("owner/name", [], [])
    args.test = True
    assert "owner/name has no 'test_split'" in message(args)


def test_hub_datasets_need_their_package_only_to_run(monkeypatch):
    monkeypatch.setattr(data.importlib.util, "find_spec", lambda name: None)
    assert "pip install datasets" in message(options("owner/name"))
    assert data.read(options("owner/name", train=False)) is None


def test_past_a_size_limit_is_refused(write, monkeypatch):
    args = write("")
    os.truncate(Path(args.data) / "train.jsonl", jsonl.MAX_BYTES + 1)  # Sparse: takes no disk.
    assert "limit of 8,000,000,000 bytes" in message(args)
    monkeypatch.setattr(jsonl, "MAX_LINE", 20)
    fits, too_long = {"text": "a" * 8}, {"text": "a" * 9}
    assert ":2: the line is over the limit of 20" in message(write(lines(fits, too_long)))


def test_digest_tells_which_split_differs(write):
    def digest(*test):
        return data.read(write(lines(TEXT), None, lines(*test), test=True)).digest()

    a, b = {"text": "a"}, {"text": "b"}
    first = digest(a, b)
    for other in (digest(b, a), digest(a), digest(a, {"text": "b "})):
        assert [split for split in first if first[split] != other[split]] == ["test"]


@seeded
@given(
    st.lists(
        st.fixed_dictionaries(
            {"text": st.text(st.characters(codec="utf-8")).filter(str.strip), "id": st.integers()}
        ),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n \t\n", "  \r\n\r\n", "\n\ufeff"]),
    st.booleans(),
    st.booleans(),
)
def test_any_spelling_gives_the_same_rows_and_digest(write, rows, encoding, newline, escape, sort):
    clean = data.read(write(lines(*rows))).digest()
    content = newline.join(json.dumps(row, ensure_ascii=escape, sort_keys=sort) for row in rows)
    records = data.read(write(content.encode(encoding)))
    assert records.train == rows
    assert records.digest() == clean


@settings(seeded, max_examples=200)
@given(
    st.sampled_from([TEXT, PAIR, CHAT]),
    st.integers(0, 90),
    st.integers(0, 12),
    st.binary(max_size=3) | st.text('[]{}":,\\ 1u', max_size=4).map(str.encode),
)
def test_a_damaged_line_is_usable_or_refused_by_number(write, row, start, length, insert):
    clean = lines(row).encode()
    start %= len(clean)
    args = write(clean + clean[:start] + insert + clean[start + length :])
    try:
        train, _, _ = load(args)
    except InputError as error:
        assert "train.jsonl:2: " in str(error) or "train.jsonl:3: " in str(error)
    else:
        assert all(train[index].length for index in range(len(train)))
