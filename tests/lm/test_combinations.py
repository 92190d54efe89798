"""Features drawn at random, together, give the textbook loop's weights on real ranks.

Kernel fusion is on. All 150 cases: `pytest tests/lm/test_combinations.py -m slow`.
"""

import json
import random
from dataclasses import dataclass, replace
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

from sharded_lm import lora
from sharded_lm.rows.sizes import _PRICE_OF_A_SHAPE
from tests.support import cluster, textbook
from tests.support.marks import slow
from tests.support.models import as_numpy
from tests.zoo.configs import VOCAB_SIZE
from tests.zoo.folders import write_zoo_model

DENSE = ["llama", "qwen3", "gemma2", "gemma3_text", "cohere2", "phi3", "gpt2", "lfm2", "nanbeige"]
# mlx-lm has no DoRA for experts.
WITH_EXPERTS = ["mixtral", "qwen3_moe", "deepseek_v3"]
UPDATES = 3
# The zoo's tokenizer reads w0 to w63, and w0 is its stop token.
USER, ASSISTANT, FIRST_WORD = 2, 3, 4
TEMPLATE = (
    "{% for m in messages %}{{ 'w2' if m.role == 'user' else 'w3' }} {{ m.content }} w0 "
    "{% endfor %}{{ 'w3 ' if add_generation_prompt }}"
)
# The most that rounding changes a value by, as a share of it.
ROUNDOFF = {"float32": 2**-24, "float16": 2**-11, "bfloat16": 2**-8}
# A lean master has 16 significant bits, and a dither may round it by a whole step.
LEAN_ROUNDOFF = 2**-15
# A lean moment is a fourth root in 127 steps, so one step changes it by up to this share.
LEAN_MOMENT_STEP = 4 / 127


@dataclass(frozen=True)
class Case:
    seed: int
    architecture: str
    tuning: str
    bits: int | None
    dtype: str
    checkpointed: bool
    ranks: int
    # The batch size and the accumulation, and those with which a resumed run goes on.
    split: tuple
    later_split: tuple
    train_on: str
    # Whether the run counts epochs, and its last update has fewer rows.
    ends_short: bool
    tile_tokens: int
    row_shares: list | None
    trainable: str | None
    stage: int | str
    offload: str
    lean: bool
    shares: list | None
    ragged: bool
    # The update after which the run stops, and is resumed.
    stops_after: int | None
    momentum: float


def draw(seed):
    rng = random.Random(seed)
    ranks, rows = rng.choice([1, 2, 2, 3]), rng.choice([2, 3, 4])
    splits = [(size, rows // size) for size in range(1, rows + 1) if rows % size == 0]
    tuning = rng.choice(["lora", "dora", "full"])
    bits = None if tuning == "full" else rng.choice([None, None, 4, 8])
    stage = rng.choice([1, 2, 2, 3, 3, "auto"])
    case = Case(
        seed=seed,
        architecture=rng.choice(DENSE if tuning == "dora" else DENSE + WITH_EXPERTS),
        tuning=tuning,
        bits=bits,
        dtype=rng.choice(["float32", "float32", "bfloat16", "float16"]),
        checkpointed=rng.choice([False, True]),
        ranks=ranks,
        split=rng.choice(splits),
        later_split=rng.choice(splits),
        train_on=rng.choice(["all", "replies", "last_reply"]),
        ends_short=rng.choice([False, True]),
        tile_tokens=0 if stage == 1 else rng.choice([0, 0, 64]),
        row_shares=rng.choice([None, None, [3, 1, 2][:ranks]]),
        trainable=None if bits else rng.choice([None, "*norm*", "*"]),
        stage=stage,
        offload="none" if stage == 1 else rng.choice(["none", "none", "frozen", "all"]),
        lean=rng.choice([False, False, True]),
        shares=rng.choice([None, [1, 3, 2][:ranks], [5, 2, 2][:ranks]]),
        ragged=rng.choice([False, True]),
        stops_after=rng.choice([None, 1, 2]),
        momentum=rng.choice([0.0, 0.9]),
    )
    if case.architecture in WITH_EXPERTS:  # On a CPU, MLX multiplies experts only in float32.
        return replace(case, dtype="float32")
    if case.architecture == "gpt2" and case.trainable == "*norm*":
        return replace(case, trainable="*ln_*")
    return case


def write_data(case, folder):
    """Chats of one or two turns. Returns them as the textbook's rows.

    Ragged ones are padded to 33 or to 65 tokens. With every other seed, all start alike.
    """
    rng, lines, rows = random.Random(case.seed), [], []
    size = case.split[0] * case.split[1]
    for _ in range(UPDATES * size - 1 if case.ends_short else 5):
        messages, tokens, is_target = [], [], []
        roles = ["user", "assistant"] * rng.randint(1, 2)
        for number, role in enumerate(roles, 1):
            words = [rng.randrange(FIRST_WORD, VOCAB_SIZE) for _ in range(rng.randint(1, 13))]
            words = words if case.ragged else words[:1] * 4
            if number == 1 and case.seed % 2:
                words = [*range(FIRST_WORD, 30), *words]
            messages.append({"role": role, "content": " ".join(f"w{word}" for word in words)})
            taken = {
                "all": True,
                "replies": role == "assistant",
                "last_reply": number == len(roles),
            }
            tokens += [USER if role == "user" else ASSISTANT, *words, 0]
            is_target += [case.train_on == "all", *[taken[case.train_on]] * (len(words) + 1)]
        lines.append(json.dumps({"messages": messages}) + "\n")
        rows.append((tokens, is_target))
    folder.mkdir()
    for split in ("train", "valid"):
        (folder / f"{split}.jsonl").write_text("".join(lines))
    return rows


def learning_rate(case):
    """A full tune's steps must be well above the rounding of its bfloat16 weights."""
    if case.tuning != "full":
        return 0.02
    # cohere2 divides its logits by 16, and so its gradients. At the usual rate, gemma3's steps
    # magnify rounding until the textbook's own bfloat16 run is a third off its float32 one.
    return {"cohere2": 1.6, "gemma3_text": 0.04}.get(case.architecture, 0.1)


def write_config(case, folder):
    options = {
        "model": str(folder / "model"),
        "data": str(folder / "data"),
        "adapter_path": str(folder / "ours"),
        "train": True,
        "seed": case.seed,
        "fine_tune_type": case.tuning,
        "num_layers": -1,
        "lora_parameters": {"rank": 4, "scale": 4.0, "dropout": 0.0},
        "optimizer": "sgd",
        "optimizer_config": {"sgd": {"momentum": case.momentum}},
        "learning_rate": learning_rate(case),
        "save_every": 1 if case.trainable else 1000,
        "val_batches": 1,
        "grad_checkpoint": case.checkpointed,
        "train_on": case.train_on,
        "trainable": case.trainable,
        "zero_stage": case.stage,
        "offload": case.offload,
        "lean_state": case.lean,
        "shares": case.shares,
        "row_shares": case.row_shares,
        "tile_tokens": case.tile_tokens,
    }
    (folder / "run.yaml").write_text(json.dumps(options))


def flags(case, folder, split, updates=UPDATES):
    size, accumulation = split
    words = f"--batch-size {size} --grad-accumulation-steps {accumulation} "
    whole = case.ends_short and updates == UPDATES
    words += "--epochs 1" if whole else f"--iters {updates * accumulation}"
    return ["--config", str(folder / "run.yaml"), *words.split()]


def run_textbook(case, folder, rows, in_float32=False):
    """What our two files would hold before training, and what they should hold after it."""
    args, model, optimizer = textbook.set_up_as(flags(case, folder, case.split))

    def files():
        apart = dict(tree_flatten(model.trainable_parameters()))
        merges = case.trainable and case.tuning != "full"
        return by_file(apart, merged_weights(model) if merges else apart)

    if in_float32:
        model.set_dtype(mx.float32)
    before = files()
    textbook.train(model, optimizer, textbook.updates_for(args, rows))
    return before, files()


def by_file(numbered, main):
    files = {"numbered": numbered, "main": main}
    return {f"{name} in the {file} file": w for file in files for name, w in files[file].items()}


def merged_weights(model):
    """The trained weights, with each adapter merged into its layer."""
    weights = dict(tree_flatten(model.trainable_parameters()))
    for path, module in model.named_modules():
        if hasattr(module, "fuse"):
            weights = {n: w for n, w in weights.items() if not n.startswith(f"{path}.")}
            weights |= dict(tree_flatten(module.fuse().parameters(), prefix=f".{path}"))
            weights[f"{path}.weight"] = weights[f"{path}.weight"].astype(module.linear.weight.dtype)
    return weights


def our_runs(case, folder):
    """The arguments of each run of the command."""
    if case.stops_after is None:
        return [flags(case, folder, case.split)]
    first = flags(case, folder, case.split, case.stops_after)
    return [first, [*flags(case, folder, case.later_split), "--resume"]]


def distance(first, second):
    return float(np.linalg.norm(as_numpy(first) - as_numpy(second)))


def tolerances(case, want, start):
    """For each tensor, the error that rounding explains.

    Each update rounds the weight once, on either side. And a gradient, which has been through
    many roundings in the model's dtype, keeps half of its digits.
    """
    least = LEAN_ROUNDOFF if case.lean else 0
    step_error = max(ROUNDOFF[case.dtype], least) ** 0.5
    if case.lean and case.momentum:
        step_error += LEAN_MOMENT_STEP
    allowed = {}
    for name, value in want.items():
        stored = max(ROUNDOFF[str(value.dtype).rpartition(".")[2]], least)
        allowed[name] = UPDATES * stored * float(np.linalg.norm(as_numpy(value)))
        allowed[name] += step_error * distance(value, start[name])
    return allowed


def worst(got, want, allowed):
    """The tensor whose error is the largest share of what is allowed, and that share."""
    shares = {}
    for name, value in want.items():
        error = distance(got[name], value)
        assert np.isfinite(error), name
        shares[name] = error / allowed[name] if error else 0.0
    return max(shares.items(), key=lambda item: item[1])


def compare(case, extra_flags=()):
    """On every rank. Rank 0 returns the worst tensor, and its share of the tolerance."""
    print(case, flush=True)
    _PRICE_OF_A_SHAPE[mx.gpu] = 0  # Or rows as short as these would spare nothing on a GPU.
    folder = Path(f"{case.seed}{''.join(extra_flags)}")
    write_zoo_model(folder / "model", case.architecture, case.dtype, case.bits, TEMPLATE)
    rows = write_data(case, folder / "data")
    write_config(case, folder)
    for argv in our_runs(case, folder):
        mx.enable_compile()  # offload=all turns it off.
        lora.run([*argv, *extra_flags])
    if mx.distributed.init().rank():
        return None

    start, want = run_textbook(case, folder, rows)
    main = folder / "ours/adapters.safetensors"
    numbered = max(folder.glob("ours/0*_adapters.safetensors"), default=main)
    got = by_file(mx.load(str(numbered)), mx.load(str(main)))
    assert {n: (w.dtype, w.shape) for n, w in got.items()} == {
        n: (w.dtype, w.shape) for n, w in want.items()
    }
    allowed = tolerances(case, want, start)
    if case.dtype != "float32" and worst(got, want, allowed)[1] > 1:
        # Some gradients keep fewer digits. Measure what the dtype does to the textbook's own
        # weights, and allow as much on either side.
        print("measuring the dtype's effect on the textbook", flush=True)
        exact = run_textbook(case, folder, rows, in_float32=True)[1]
        allowed = {name: allowed[name] + 2 * distance(want[name], exact[name]) for name in want}
    assert worst(start, want, allowed)[1] > 2, "a run that trained nothing would come too near"
    return worst(got, want, allowed)


def compare_seeds(seeds):
    return [compare(draw(seed)) for seed in seeds]


def by_ranks(seeds):
    """The seeds in tens, each ten with one number of ranks."""
    for ranks in (1, 2, 3):
        own = [seed for seed in seeds if draw(seed).ranks == ranks]
        yield from ((ranks, own[start : start + 10]) for start in range(0, len(own), 10))


@pytest.mark.timeout(1000)
@pytest.mark.parametrize(
    ("ranks", "seeds"),
    [*by_ranks(range(2)), *(slow(*group) for group in by_ranks(range(2, 150)))],
    ids=str,
)
def test_random_combinations_give_the_textbooks_weights(ranks, seeds, tmp_path):
    results = cluster.launch(ranks, compare_seeds, tmp_path, seeds, deadline=900)[0]
    assert len(results) == len(seeds)
    assert [(draw(seed), found) for seed, found in zip(seeds, results) if found[1] > 1] == []


@pytest.mark.long
def test_ranks_whose_own_batches_would_be_compiled_or_not(tmp_path):
    ((_, share),) = cluster.launch(2, compare_seeds, tmp_path, [97])[0]
    assert share <= 1


def with_a_wrong_rate(dtype, rate):
    alone = {"ranks": 1, "shares": None, "row_shares": None, "stops_after": None}
    case = replace(draw(2), dtype=dtype, architecture="llama", lean=False, stage=2, **alone)
    return compare(case, ["--learning-rate", str(rate * learning_rate(case))])


@pytest.mark.long
@pytest.mark.parametrize(("dtype", "rate"), [("float32", 1.002), slow("bfloat16", 1.25)])
def test_the_comparison_notices_steps_of_the_wrong_size(dtype, rate, tmp_path):
    ((_, share),) = cluster.launch(1, with_a_wrong_rate, tmp_path, dtype, rate)
    assert share > 1
