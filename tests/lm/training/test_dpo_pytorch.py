"""`objective: dpo` saves the weights of a PyTorch loop that holds a second, frozen model.

These need the extra `peers`.
"""

import copy
import json

import pytest

from sharded_lm import lora
from sharded_optim.testing import run_ranks
from tests.lm.test_combinations import ASSISTANT, TEMPLATE, USER
from tests.lm.training.test_batches import weights
from tests.lm.training.test_dpo import FORMS, PAIRS
from tests.support.parity import assert_same_weights
from tests.support.textbook import updates_of
from tests.zoo.folders import write_zoo_model

pytestmark = pytest.mark.slow

RATE, BETA, BATCH, UPDATES = 0.02, 0.3, 2, 4


def gap(model, prompt, *answers):
    import torch

    given, found = [USER, *prompt, 0, ASSISTANT], []
    for answer in answers:
        tokens = torch.tensor([[*given, *answer, 0]])
        logprobs = model(input_ids=tokens).logits.log_softmax(-1)[0, :-1]
        found.append(logprobs.gather(1, tokens[0, 1:, None])[len(given) - 1 :].sum())
    return found[0] - found[1]


def as_mlx_lm_saves(model):
    found = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            value = weight.detach().numpy().copy()
            layer, is_adapter, which = name.removeprefix("base_model.model.").partition(".lora_")
            found |= {f"{layer}.lora_{which[0].lower()}": value.T} if is_adapter else {name: value}
    return found


def by_pytorch(folder, kind):
    """The weights before and after. Adapters are saved as they start, for the command."""
    import peft
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "model", tie_word_embeddings=True
    )
    frozen = copy.deepcopy(model).requires_grad_(False)
    if kind == "lora":
        config = peft.LoraConfig(r=8, lora_alpha=160, target_modules="all-linear")
        model = peft.get_peft_model(model, config)
        model.save_pretrained(folder / "start")
    start, optimizer = as_mlx_lm_saves(model), torch.optim.SGD(model.parameters(), RATE)
    for pairs in updates_of(PAIRS, BATCH, 0, UPDATES, None, 0):
        margins = torch.stack([gap(model, *pair) - gap(frozen, *pair) for pair in pairs])
        optimizer.zero_grad()
        (-torch.nn.functional.logsigmoid(BETA * margins).mean()).backward()
        optimizer.step()
    return start, as_mlx_lm_saves(model)


@pytest.mark.parametrize("legs", [[1], [3], [3, 1]], ids=["one rank", "three", "resumed"])
@pytest.mark.parametrize("kind", ["full", "lora"])
def test_saved_weights(kind, legs, tmp_path):
    write_zoo_model(tmp_path / "model", "llama", template=TEMPLATE)
    rows = (json.dumps(FORMS["text"](*pair)) + "\n" for pair in PAIRS)
    (tmp_path / "train.jsonl").write_text("".join(rows))
    start, want = by_pytorch(tmp_path, kind)

    flags = f"--model {tmp_path / 'model'} --data {tmp_path} --adapter-path {tmp_path / 'out'}"
    flags += f" --train --resume --objective dpo --dpo-beta {BETA} --fine-tune-type {kind}"
    flags += f" --num-layers -1 --optimizer sgd --learning-rate {RATE} --batch-size {BATCH}"
    flags += " --zero-stage 3"
    flags += f" --resume-adapter-file {tmp_path / 'start'}" if kind == "lora" else " --trainable *"
    for leg, ranks in enumerate(legs, 1):
        argv = f"{flags} --iters {UPDATES * leg // len(legs)}".split()
        run_ranks(ranks, lambda _, argv=argv: lora.run(argv))
    assert_same_weights(weights(tmp_path / "out"), want, start)
