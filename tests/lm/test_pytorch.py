"""On a real model, the command saves the weights that PyTorch and transformers train.

These need the extra `peers`, and on Linux OpenBLAS. The BLAS that comes with MLX there adds a
product's terms one after another, which alone puts some tensors off by 0.16% of their change.
"""

import ctypes.util
import json
import sys

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import convert

from tests.support import cluster
from tests.support.parity import assert_same_weights

pytestmark = pytest.mark.slow

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RATE, BATCH, SEED = 0.01, 3, 7
TURNS = [
    ["Amber?", "Fog is coming.", "And red?", "The ferry is late, so wait inside."],
    ["What does the blue lamp mean tonight?", "Tide."],
    ["Hi", "Hello.", "Green?", "The bridge is open.", "Thanks", "Any time."],
    ["White?", "Closed.", "The market?", "Yes."],
]
CHATS = [
    [{"role": "system", "content": "Read lamps."}]
    + [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]
    for turns in TURNS
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base") / "model"
    convert(REAL_MODEL, str(folder), dtype="float32")
    return folder


def precise_products():
    if sys.platform != "linux":
        return {}
    blas = ctypes.util.find_library("openblas")
    assert blas, "install OpenBLAS, as with `apt install libopenblas0`"
    return {"LD_PRELOAD": blas, "OPENBLAS_NUM_THREADS": "1"}


def labelled(tokenizer, chat, train_on):
    """Tokens and labels, as transformers takes them."""

    def tokens_of(messages, **more):
        return tokenizer.apply_chat_template(messages, return_dict=False, **more)

    tokens = tokens_of(chat)
    if train_on == "all":
        return tokens, tokens
    labels = [-100] * len(tokens)
    for index in range(2, len(chat), 2):
        start = len(tokens_of(chat[:index], add_generation_prompt=True))
        stop = tokens.index(tokenizer.eos_token_id, start) + 1
        labels[start:stop] = tokens[start:stop]
    return tokens, labels


def by_pytorch(train_on):
    """The weights before and after one epoch, and each update's loss."""
    import torch
    import transformers

    def weights():
        return {name: value.detach().numpy().copy() for name, value in model.named_parameters()}

    def padded(rows, value):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, value)

    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    # This model's stop token is also its padding, whose row transformers would give no gradient.
    model.get_input_embeddings().padding_idx = None
    optimizer, start, losses = torch.optim.SGD(model.parameters(), RATE), weights(), []
    order = np.random.default_rng([SEED, 0]).permutation(len(CHATS))
    for rows in np.split(order, [BATCH]):
        tokens, labels = zip(*(labelled(tokenizer, CHATS[row], train_on) for row in rows))
        loss = model(input_ids=padded(tokens, 0), labels=padded(labels, -100)).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return start, weights(), losses


@pytest.mark.timeout(1500)
@pytest.mark.parametrize(("train_on", "ranks"), [("replies", 2), ("all", 1)])
def test_a_full_tune_on_chats_of_several_turns(train_on, ranks, base, tmp_path):
    lines = (json.dumps({"messages": chat}) + "\n" for chat in CHATS)
    (tmp_path / "train.jsonl").write_text("".join(lines))
    flags = f"--model {base} --data {tmp_path} --train --train-on {train_on} --zero-stage 3"
    flags += " --fine-tune-type full --num-layers -1 --trainable * --keep-checkpoints 0"
    flags += f" --optimizer sgd --learning-rate {RATE} --batch-size {BATCH} --seed {SEED}"
    flags += " --epochs 1 --steps-per-report 1"
    command = [sys.executable, "-m", "sharded_lm.lora", *flags.split()]
    cluster.succeed(ranks, command, tmp_path, env=precise_products(), deadline=1200)

    out = tmp_path / "rank0" / "adapters"
    got = {name: np.array(w) for name, w in mx.load(str(out / "adapters.safetensors")).items()}
    start, want, losses = by_pytorch(train_on)
    assert_same_weights(got, want, start)
    reports = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    assert [report["loss"] for report in reports] == pytest.approx(losses, rel=1e-4)
