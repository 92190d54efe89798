"""Wherever `mlx_lm.lora` trains, `sharded_lm.lora` reads its config and data in the same way.

Stage 0 ends with stock's weights, and the others train the same parameters into the same files.
"""

import json
import random
import sys
import warnings

import mlx.core as mx
import pytest
import yaml
from mlx_lm import lora as stock

from sharded_lm import lora
from tests.support.parity import read_files
from tests.support.tiny_model import write_model

LORA = {"rank": 4, "scale": 4.0, "dropout": 0.0}
# For each of stock's keys, values that people write. Stock fails on a few.
KEYS = {
    "fine_tune_type": ["lora", "dora", "full", None],
    "num_layers": [1, 2, -1, 0, -3],
    "batch_size": [1, 2],
    "iters": [2, 3, 4],
    "grad_accumulation_steps": [1, 2, None],
    "val_batches": [1, -1, 0, -2],
    "steps_per_eval": [1, 2, 200, -2, 0],
    "steps_per_report": [1, 10, -1],
    "save_every": [2, 100, 1e9, -2],
    "max_seq_length": [64, 2048],
    "seed": [0, 7, None],
    "test": [False, None],
    "test_batches": [0, "all", 100],
    "mask_prompt": [False, True, None],
    "report_to": [None, ""],
    "hf_dataset": [None, False],
    "lora_parameters": [
        LORA,
        LORA | {"alpha": 16},
        LORA | {"keys": ["self_attn.q_proj", "no.such"], "lora_alpha": 8},
        LORA | {"keys": None},
        None,
    ],
    "lr_schedule": [
        None,
        {},
        {"name": "cosine_decay", "arguments": [0.05, 10, 0.0], "warmup_steps": 5},
        {"name": "linear_schedule", "arguments": [0.05, 0.01, 4], "warmup": 1, "warmup_init": 0.02},
    ],
    "optimizer_config": [
        {},
        {"sgd": {"momentum": 0.9}, "lion": {"betas": 1}},
        {"weight_decay": 0.1, "adamw": {"weight_decy": 0.1}},
    ],
}
UNKNOWN = {"lora_layers": 2, "use_dora": False, "stage": "sft", "wandb": None, "3": [{"a": None}]}
UNKNOWN |= {
    "weight_decay": 0.01,
    "num_epochs": 3,
    "warmup_steps": 10,
    "note": "caf\xe9",
    "epochs": 9,
}
USER = {"role": "user", "content": "Explain the amber lamp."}
REPLY = {"role": "assistant", "content": "Fog is coming."}
# For each format, a usual row and then odd ones.
ROWS = [
    [{"text": "The amber lamp."}, {"text": " \n"}, {"text": "a", "id": None}],
    [
        {"prompt": "Explain.", "completion": "Fog."},
        {"prompt": "2 + 2", "completion": 4},
        {"prompt": "", "completion": ""},
        {"prompt": "a", "completion": ["a"], "text": "b"},
    ],
    [
        {"messages": [USER, REPLY]},
        {"messages": [USER, {"role": "tool", "content": {"fog": True}}, REPLY]},
        {"messages": [{"role": "user", "content": ""}, REPLY | {"weight": 1}], "tools": []},
    ],
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), num_hidden_layers=2)


def compare(model, folder, text, files, monkeypatch):
    """Whether stock trained. If it did, so did we, to the same files."""
    mx.disable_compile()
    for name, content in files.items():
        (folder / name).write_text(content)
    (folder / "run.yaml").write_text(text)
    argv = ["-c", str(folder / "run.yaml"), "--model", str(model), "--data", str(folder), "--train"]
    argv += ["--optimizer", "sgd", "--learning-rate", "0.05"]

    def run_stock(out, *more):
        monkeypatch.setattr(
            sys, "argv", ["lora", *argv, "--adapter-path", str(folder / out), *more]
        )
        stock.main()
        return read_files(folder / out)

    try:
        want = run_stock("stock")
    except Exception:
        return False
    got = {}
    for stage in "03":
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            lora.run([*argv, "--adapter-path", str(folder / stage), "--zero-stage", stage])
        got[stage] = read_files(folder / stage)
        assert got[stage].keys() == want.keys()
    for name, (dtypes, weights) in want.items():
        assert got["0"][name][0] == got["3"][name][0] == dtypes
        assert all((got["0"][name][1][key] == value).all() for key, value in weights.items())
    return True


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.long
@pytest.mark.parametrize(
    "seeds", [range(6), pytest.param(range(6, 200), marks=pytest.mark.slow)], ids=str
)
def test_random_configs_and_data(seeds, model, tmp_path, monkeypatch):
    trained = 0
    for seed in seeds:
        rng = random.Random(seed)
        config = {key: rng.choice(values) for key, values in KEYS.items()}
        usual, *odd = rng.choice(ROWS)
        config["mask_prompt"] = config["mask_prompt"] and "text" not in usual
        config |= dict(rng.sample(list(UNKNOWN.items()), 3))
        text = "seed: 1\n" * rng.randrange(2) + yaml.safe_dump(config, sort_keys=False)
        files = {"test.jsonl": lines([usual, {"other": 1}])}
        for split in ("train", "valid")[: rng.randint(1, 2)]:
            files[f"{split}.jsonl"] = lines([usual, *rng.choices([usual, usual, *odd], k=3)])
        (tmp_path / str(seed)).mkdir()
        trained += compare(model, tmp_path / str(seed), text, files, monkeypatch)
    assert trained >= len(seeds) / 2


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        (f"lora_layers: 2\nuse_dora: false\nlora_parameters: {LORA | {'alpha': 16}}", ROWS[0][:2]),
        ("iters: 0", ROWS[0][:1]),
        ("num_layers: 0", ROWS[1][:2]),
        ("mask_prompt: true", ROWS[2][:3]),
    ],
)
def test_known_cases(text, rows, model, tmp_path, monkeypatch):
    files = {"train.jsonl": lines(rows), "test.jsonl": lines([rows[0], {"bad": "row"}])}
    text = f"iters: 3\nbatch_size: 1\nnum_layers: 1\n{text}"
    assert compare(model, tmp_path, text, files, monkeypatch)
