"""Features drawn at random, together, give the weights of `mlx_lm.lora` on the same real ranks.

Kernel fusion is on. All 160 cases: `pytest tests/lm/test_combinations.py -m slow`.
"""

import json
import random
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm import lora as stock
from mlx_lm.tuner import trainer

from sharded_lm import lora
from sharded_lm.compat.reuse import rebound
from sharded_optim.integration import random_words, set_random_key
from tests.support import cluster
from tests.support.marks import slow
from tests.support.models import as_numpy
from tests.zoo.configs import VOCAB_SIZE
from tests.zoo.folders import write_zoo_model

DENSE = ["llama", "qwen3", "gemma2", "gemma3_text", "cohere2", "phi3", "gpt2", "lfm2", "nanbeige"]
# mlx-lm has no DoRA for experts.
WITH_EXPERTS = ["mixtral", "qwen3_moe", "deepseek_v3"]
UPDATES = 3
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
    accumulation: int
    dropout: float
    trainable: str | None
    stage: int | str
    offload: str
    lean: bool
    shares: list | None
    ragged: bool
    # The update after which the run stops, and is resumed.
    stops_after: int | None
    momentum: float


def draw(seed, ranks):
    rng = random.Random(seed)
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
        accumulation=rng.choice([1, 2]),
        dropout=0.0 if tuning == "full" else rng.choice([0.0, 0.2]),
        trainable=None if bits else rng.choice([None, "*norm*", "*"]),
        stage=stage,
        offload="none" if stage == 1 else rng.choice(["none", "none", "frozen", "all"]),
        lean=rng.choice([False, False, True]),
        shares=rng.choice([None, [1, 3][:ranks], [5, 2][:ranks]]),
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
    """Ragged rows are padded to 33 or to 65 tokens, and in one batch the ranks have one each."""
    rng = random.Random(case.seed)
    lengths = [5, 12, 25, 36, 41, 50] if case.ragged else [20] * 6
    folder.mkdir()
    for split in ("train", "valid"):
        rows = [" ".join(f"w{rng.randrange(2, VOCAB_SIZE)}" for _ in range(n)) for n in lengths]
        lines = [json.dumps({"text": row}) + "\n" for row in rows]
        (folder / f"{split}.jsonl").write_text("".join(lines))


def learning_rate(case):
    """A full tune's steps must be well above the rounding of its bfloat16 weights."""
    if case.tuning != "full":
        return 0.02
    # cohere2 divides its logits by 16, and so its gradients.
    return 1.6 if case.architecture == "cohere2" else 0.1


def stock_options(case, folder):
    iters = UPDATES * case.accumulation
    return {
        "model": str(folder / "model"),
        "data": str(folder / "data"),
        "train": True,
        "seed": case.seed,
        "fine_tune_type": case.tuning,
        "num_layers": -1,
        "lora_parameters": {"rank": 4, "scale": 4.0, "dropout": case.dropout},
        "optimizer": "sgd",
        "optimizer_config": {"sgd": {"momentum": case.momentum}},
        "learning_rate": learning_rate(case),
        "batch_size": 2,
        "iters": iters,
        "save_every": iters,
        "val_batches": 1,
        "grad_checkpoint": case.checkpointed,
        "grad_accumulation_steps": case.accumulation,
    }


def run_stock(case, folder, in_float32=False):
    """What our two files would hold before training, and what they should hold after it."""
    seen = []

    def files_of(model):
        apart = dict(tree_flatten(model.trainable_parameters()))
        merges = case.trainable and case.tuning != "full"
        return by_file(apart, merged_weights(model) if merges else apart)

    def train(model, **keywords):
        # mlx-lm has no --trainable, so this does what its user would do in Python.
        for path, module in model.named_modules():
            for key, value in module.items():
                named = case.trainable and fnmatchcase(f"{path}.{key}", case.trainable)
                if named and isinstance(value, mx.array) and not key.startswith("_"):
                    module.unfreeze(keys=key, recurse=False)
        if in_float32:
            model.set_dtype(mx.float32)
        seen.append(files_of(model))
        trainer.train(model=model, **keywords)
        seen.append(files_of(model))

    unset = vars(stock.build_parser().parse_args([])) | stock.CONFIG_DEFAULTS
    options = unset | stock_options(case, folder) | {"adapter_path": str(folder / "stock")}
    run = rebound(stock.run, train_model=rebound(stock.train_model, train=train))
    run(SimpleNamespace(**options))
    return seen


def by_file(numbered, main):
    files = {"numbered": numbered, "main": main}
    return {f"{name} in the {file} file": w for file in files for name, w in files[file].items()}


def merged_weights(model):
    """The trained weights, with each adapter merged into its layer."""
    weights = dict(tree_flatten(model.trainable_parameters()))
    # A merged layer draws initial weights, which must not change the dropout that follows.
    words = random_words()
    for path, module in model.named_modules():
        if hasattr(module, "fuse"):
            weights = {n: w for n, w in weights.items() if not n.startswith(f"{path}.")}
            weights |= dict(tree_flatten(module.fuse().parameters(), prefix=f".{path}"))
            weights[f"{path}.weight"] = weights[f"{path}.weight"].astype(module.linear.weight.dtype)
    set_random_key(words)
    return weights


def our_runs(case, folder):
    """The arguments of each run of the command."""
    options = stock_options(case, folder) | {
        "adapter_path": str(folder / "ours"),
        "trainable": case.trainable,
        "zero_stage": case.stage,
        "offload": case.offload,
        "lean_state": case.lean,
        "shares": case.shares,
    }
    (folder / "run.yaml").write_text(json.dumps(options))
    argv = ["--config", str(folder / "run.yaml")]
    if case.stops_after is None:
        return [argv]
    return [[*argv, "--iters", str(case.stops_after * case.accumulation)], [*argv, "--resume"]]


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


def on_any_rank(condition):
    return bool(mx.distributed.all_sum(mx.array(int(condition)), stream=mx.cpu))


def compare(case, extra_flags=()):
    """On every rank. Rank 0 returns the worst tensor, and its share of the tolerance."""
    print(case, flush=True)
    folder = Path(f"{case.seed}{''.join(extra_flags)}")
    model = write_zoo_model(folder / "model", case.architecture, case.dtype, case.bits)
    write_data(case, folder / "data")
    block = type(model.layers[0])
    plain_call = block.__call__

    def afresh(run, *args):
        # offload=all turns compiling off, and checkpointing patches the block's class for good.
        mx.enable_compile()
        result = run(*args)
        block.__call__ = plain_call
        return result

    start, want = afresh(run_stock, case, folder)
    for argv in our_runs(case, folder):
        afresh(lora.run, [*argv, *extra_flags])
    got = want  # Only rank 0 has files.
    if mx.distributed.init().rank() == 0:
        numbered = folder / f"ours/{UPDATES * case.accumulation:07d}_adapters.safetensors"
        got = by_file(mx.load(str(numbered)), mx.load(str(folder / "ours/adapters.safetensors")))
    assert {n: (w.dtype, w.shape) for n, w in got.items()} == {
        n: (w.dtype, w.shape) for n, w in want.items()
    }

    allowed = tolerances(case, want, start)
    if case.dtype != "float32" and on_any_rank(worst(got, want, allowed)[1] > 1):
        # Some gradients keep fewer digits. Measure what the dtype does to stock's own weights,
        # and allow as much on either side.
        print("measuring the dtype's effect on stock", flush=True)
        exact = afresh(run_stock, case, folder, True)[1]
        allowed = {name: allowed[name] + 2 * distance(want[name], exact[name]) for name in want}
    assert worst(start, want, allowed)[1] > 2, "a run that trained nothing would come too near"
    return worst(got, want, allowed)


def compare_seeds(seeds):
    return [compare(draw(seed, mx.distributed.init().size())) for seed in seeds]


def batches_of_ten(first, last):
    return [range(start, start + 10) for start in range(first, last, 10)]


@pytest.mark.parametrize(
    ("ranks", "seeds"),
    [
        (2, range(3)),
        *(slow(2, seeds) for seeds in batches_of_ten(0, 100)),
        *(slow(1, seeds) for seeds in batches_of_ten(100, 160)),
    ],
    ids=str,
)
def test_random_combinations_give_stocks_weights(ranks, seeds, tmp_path):
    results = cluster.launch(ranks, compare_seeds, tmp_path, list(seeds), deadline=900)[0]
    assert len(results) == len(seeds)
    assert {draw(seed, ranks): found for seed, found in zip(seeds, results) if found[1] > 1} == {}


def with_a_wrong_rate(dtype, rate):
    case = replace(draw(2, ranks=1), dtype=dtype, stops_after=None)
    return compare(case, ["--learning-rate", str(rate * learning_rate(case))])


@pytest.mark.parametrize(("dtype", "rate"), [("float32", 1.002), slow("bfloat16", 1.25)])
def test_the_comparison_notices_steps_of_the_wrong_size(dtype, rate, tmp_path):
    ((_, share),) = cluster.launch(1, with_a_wrong_rate, tmp_path, dtype, rate)
    assert share > 1
