"""The command `sharded_lm.plan`, and the planner behind `--zero-stage auto`."""

import json
import re
import shutil
import struct
from types import SimpleNamespace

import huggingface_hub
import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm import utils
from mlx_lm.models import llama

from examples.benchmarks import metal_plans
from examples.benchmarks import plan_accuracy as accuracy
from sharded_lm import plan
from sharded_lm.planning.advice import advise, longest_row
from sharded_lm.planning.outline import Outline
from sharded_lm.planning.planner import MARGIN, Planner
from sharded_lm.planning.workload import Workload
from tests.support.marks import needs_standin
from tests.support.planning import peak
from tests.support.tiny_model import CONFIG, DATA, write_model

FULL = "--fine-tune-type full --num-layers -1"
SMALL = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 8}


def write_headers(folder, dtype="F32", **config):
    """A model with no weights in its file, and the number of its parameters."""
    config = CONFIG | config
    tensors = tree_flatten(llama.Model(llama.ModelArgs.from_dict(config)).parameters())
    header = json.dumps(
        {name: {"dtype": dtype, "shape": t.shape, "data_offsets": [0, 0]} for name, t in tensors}
    ).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    (folder / "config.json").write_text(json.dumps(config))
    return sum(tensor.size for _, tensor in tensors)


def options(model, more=""):
    return plan.parse(["--model", str(model), *more.split()])


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    write_headers(folder, **SMALL)
    return folder


@pytest.mark.slow
def test_a_70b_model_is_planned_from_its_headers_with_no_memory(tmp_path, capsys):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    count = write_headers(tmp_path, "BF16", **sizes, **heads, vocab_size=128256)
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    plan.main(
        ["--model", str(tmp_path), "--ranks", "4", "--memory", "96GB", "--json", "--offload=none"]
    )
    assert mx.get_peak_memory() - before < 50e6
    result = json.loads(capsys.readouterr().out)
    stages = result["stages"]
    assert stages["0"]["weights_bytes"] == pytest.approx(2 * count, rel=0.01)
    assert stages["3"]["weights_bytes"] == pytest.approx(2 * count / 4, rel=0.01)
    assert stages["3"]["activations_bytes"] > 2 * 2047 * 128256
    assert [stage["fits"] for stage in stages.values()] == [False, False, False, True]
    assert result["advice"]["zero_stage"] == 3
    assert result["advice"]["bytes_sent"] < stages["3"]["bytes_sent"]


def test_text_shows_every_part_at_the_datas_longest_batch(tmp_path, capsys):
    plan.main(
        [
            "--model",
            str(write_model(tmp_path, max_position_embeddings=64)),
            "--data",
            str(DATA),
            *FULL.split(),
        ]
    )
    text = capsys.readouterr().out
    assert "2 x 33 tokens" in text
    for label in ("masters", "optimizer state", "gathered units", "activations", "Thunderbolt"):
        assert label in text
    assert re.search(r"\n  --zero-stage [12] --batch-size 4 --memory-budget [\d.]+GB\n", text)


def test_the_longest_row_is_found_among_longer_ones_that_have_no_target(tmp_path):
    model = write_model(tmp_path / "model")
    rows = [("a", "b")] * 2000 + [("lamp " * 900, "b")] * 60 + [("a", "lamp " * 60)]
    lines = (json.dumps({"prompt": prompt, "completion": answer}) for prompt, answer in rows)
    (tmp_path / "train.jsonl").write_text("\n".join(lines))
    flags = f"--data {tmp_path} --mask-prompt --max-seq-length 800 --epochs 1 --seed 1"
    args = options(model, flags)
    assert 60 < Workload.of(args, Outline(args)).longest < 800


@pytest.mark.parametrize("config", [{}, {"quantization": {"group_size": 32, "bits": 4}}])
def test_a_config_alone_gives_the_same_plan(config, tmp_path):
    model = write_model(tmp_path, torch_dtype="bfloat16", **config)
    args = options(model / "config.json", "--num-layers 2 --max-seq-length 64")
    with_files = peak(args, 3)
    (model / "model.safetensors").unlink()
    assert peak(args, 3) == with_files


@pytest.mark.slow
def test_unlike_machines_get_shares_and_a_bar_each(small, capsys):
    more = f"{FULL} --batch-size 2 --max-seq-length 32"
    plan.main(["--model", str(small), "--memory", "60MB,160MB", *more.split()])
    text = capsys.readouterr().out
    small_share, large_share = map(int, re.search(r"--shares (\d+),(\d+)", text).groups())
    assert 2 * small_share < large_share and "--grad-checkpoint" not in text
    assert re.search(r"rank 0 +█+░* .* of 60.00 MB\n  stock +█+▓+ .*does not fit", text)
    assert re.search(r"rank 1 +█+░* .* of 160.00 MB", text)


def test_the_longest_row_fits_and_a_longer_one_does_not(small):
    args = options(small, "--num-layers -1 --batch-size 2 --max-seq-length 64")
    planner = Planner(args, 400e6)
    tokens = longest_row(planner)
    assert tokens > 64 and planner.for_rows_of(tokens).choose([3]).set_up.recomputes
    assert not planner.for_rows_of(int(1.06 * tokens) + 32).choose([3])


def test_a_frozen_base_goes_to_disk_only_if_it_must_and_may(small):
    args = options(small, "--ranks 1 --num-layers 2 --batch-size 1 --max-seq-length 32")
    choices = [Planner(args, b, args.free).choose([1, 2, 3]) for b in (1e9, 25e6)]
    assert [(choice.set_up.stage, choice.set_up.offload) for choice in choices] == [
        (1, "none"),
        (3, "frozen"),
    ]
    assert Planner(args, 25e6).choose([1, 2, 3]) is None


@pytest.mark.slow
def test_all_state_on_disk_is_advised_but_never_chosen(tmp_path):
    write_headers(tmp_path, "BF16", **SMALL | {"num_hidden_layers": 24})
    args = options(tmp_path, f"{FULL} --ranks 1 --batch-size 1 --max-seq-length 32 --memory 120MB")
    assert Planner(args, 120e6, args.free).choose([1, 2, 3]) is None
    result = plan.report(args)
    disk, trained = result["disk"], result["stages"]["0"]["gradients_bytes"]
    assert result["advice"]["offload"] == "all"
    assert disk["space_bytes"] == disk["written_bytes"] == pytest.approx(7 * trained, rel=0.01)
    assert disk["run_written_bytes"] == pytest.approx((7 * 1001 + 8 * 10) * trained, rel=0.01)
    assert "write" in plan.as_text(result) and disk["seconds"] > 0


def test_logits_and_attention_are_rows_of_their_own(tmp_path):
    write_headers(tmp_path, vocab_size=5000)
    args = options(tmp_path, "--ranks 1 --batch-size 1 --num-layers -1 --max-seq-length 1025")
    stock, ours = (peak(args, stage) for stage in (0, 3))
    assert stock.logits >= 2 * 4 * 1024 * 5000 > 4 * ours.logits > 0
    assert stock.attention >= 3 * 2 * 4 * 1024**2 > 2 * ours.attention > 0


def test_a_recurrent_layer_is_traced_folded_to_the_same_peak(tmp_path):
    config = accuracy.HYBRID | {"num_hidden_layers": 2, "full_attention_interval": 2}
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | config))
    args = options(tmp_path, "--ranks 1 --batch-size 1 --num-layers -1 --max-seq-length 250")
    quick, whole = peak(args, 0), peak(args, 0, skip_blocks=False)
    assert quick.total == pytest.approx(whole.total, rel=0.1) and quick != whole


def test_mambas_loop_is_folded_in_a_sharded_step(tmp_path):
    config = {"model_type": "mamba", "num_hidden_layers": 1, "state_size": 16, "conv_kernel": 4}
    config |= {"use_bias": False, "use_conv_bias": True, "time_step_rank": 4}
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | config))
    args = options(tmp_path, "--ranks 1 --batch-size 1 --num-layers -1 --max-seq-length 129")
    quick, whole = peak(args, 3), peak(args, 3, skip_blocks=False)
    # The CPU errs 12% high. Metal's queue holds other steps of the short loop than of the long.
    least, most = (1, 1.15) if mx.default_device() == mx.cpu else (0.9, 1.1)
    assert least < quick.total / whole.total < most and quick != whole


def test_a_hub_model_needs_only_its_small_files_and_headers(tmp_path, monkeypatch):
    local = write_model(tmp_path / "local", quantization={"group_size": 32, "bits": 4})
    cache = shutil.copytree(local, tmp_path / "cache", ignore=lambda *_: ["model.safetensors"])
    names = {mx.float32: "F32", mx.uint32: "U32"}
    tensors = {
        name: SimpleNamespace(dtype=names[tensor.dtype], shape=list(tensor.shape))
        for name, tensor in mx.load(str(local / "model.safetensors")).items()
    }

    def download(repository, allow_patterns, **_):
        assert not any("safetensors" in pattern for pattern in allow_patterns)
        return cache

    metadata = SimpleNamespace(files_metadata={"model": SimpleNamespace(tensors=tensors)})
    monkeypatch.setattr(utils, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "get_safetensors_metadata", lambda _: metadata)
    both = [options(model, "--num-layers 2 --max-seq-length 64") for model in ("owner/name", local)]
    assert len({peak(args, 3) for args in both}) == 1


@pytest.mark.parametrize("more", ["", "--grad-checkpoint --grad-accumulation-steps 2"])
@pytest.mark.parametrize("stage", [1, 3])
def test_skipping_like_blocks_changes_the_peak_little(tmp_path, stage, more):
    write_headers(tmp_path, **SMALL | {"num_hidden_layers": 20})
    args = options(tmp_path, f"{FULL} --max-seq-length 256 {more}")
    quick, whole = peak(args, stage), peak(args, stage, skip_blocks=False)
    assert quick.total == pytest.approx(whole.total, rel=0.05)
    assert quick.activations == pytest.approx(whole.activations, rel=0.05)


@pytest.mark.parametrize(
    ("dtype", "more"),
    [
        ("F32", f"{FULL} --optimizer muon"),
        ("BF16", f"{FULL} --optimizer adafactor --max-grad-norm 1 --reduce-dtype fp32"),
        ("F16", f"{FULL} --ranks 1"),
        ("F32", f"{FULL} --compute-dtype bf16 --units model.layers.*.mlp"),
        ("BF16", "--fine-tune-type dora --num-layers 2 --ranks 32"),
    ],
)
def test_any_options_are_planned_without_evaluating(dtype, more, tmp_path):
    count = write_headers(
        tmp_path, dtype, **SMALL | {"num_hidden_layers": 5}, max_position_embeddings=512
    )
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.disable_compile()
    result = plan.report(options(tmp_path, f"--max-seq-length 32 {more}"))
    assert mx.get_peak_memory() - before < count / 4
    for stage in result["stages"].values():
        assert stage["peak_bytes"] > stage["weights_bytes"] + stage["activations_bytes"]


@pytest.mark.slow
def test_advice_gets_leaner_as_memory_shrinks(small):
    args = options(small, f"{FULL} --batch-size 8 --max-seq-length 128 --grad-accumulation-steps 3")
    planner, found = Planner(args, 0), []
    for planner.budget in (1e9, 140e6, 100e6, 45e6):
        advised, choice = advise(planner)
        settings = advised.args
        assert advised.peak(choice.set_up).total * MARGIN <= planner.budget
        found.append((choice.set_up.recomputes, choice.rows[0]))
        assert (settings.batch_size, settings.grad_accumulation_steps) == (8, 3)
    assert found[0] == (False, 4)
    assert found[1] != found[0] and found[2][0] and found[2][1] < 4
    assert settings.ranks > 2
    planner.budget = 1e6
    assert advise(planner) is None


def test_advice_takes_lean_state_before_it_adds_machines(tmp_path):
    write_headers(tmp_path, "BF16", **SMALL)
    args = options(tmp_path, f"{FULL} --batch-size 2 --max-seq-length 32")
    settings = advise(Planner(args, 55e6))[0].args
    assert (settings.lean_state, settings.master_dtype, settings.ranks) == (True, "float32", 2)


def test_auto_takes_the_least_traffic_that_fits(small):
    args = options(small, f"{FULL} --ranks 4 --max-seq-length 32 --grad-accumulation-steps 4")
    planner, choices = Planner(args, 0), []
    peaks = [peak(args, stage).total * MARGIN + 1 for stage in (1, 2, 3)]
    for planner.budget in (*peaks[:2], (peaks[1] + peaks[2]) / 2, peaks[2], peaks[2] - 2):
        choices.append(planner.choose())
    assert choices.pop().set_up.recomputes and not any(c.set_up.recomputes for c in choices)
    assert [choice.set_up.stage for choice in choices] == [1, 2, 3, 3]
    assert choices[2].kept_units > choices[3].kept_units == 0
    assert [c.bytes_sent for c in choices] == sorted({c.bytes_sent for c in choices})


@pytest.mark.parametrize(
    ("damage", "more", "expected"),
    [
        (lambda file: file.write_bytes(b"no"), "", "cannot read its header"),
        (lambda file: file.write_text("version https://git-lfs"), "", "cannot read its header"),
        (lambda file: None, "--memory 1GB,2GB --ranks 3", "2 sizes for 3 ranks"),
        (lambda file: None, "--shares 1,2 --ranks 3", "2 numbers, and there are 3 ranks"),
        (lambda file: None, "--ranks 0", "--ranks: expected a whole number"),
        (lambda file: None, "--memory lots", "such as 24GB"),
        (lambda file: None, "--num-layers 9", "only has 3 layers"),
    ],
)
def test_bad_input_is_one_line(damage, more, expected, tmp_path):
    write_headers(tmp_path)
    damage(tmp_path / "model.safetensors")
    with pytest.raises(SystemExit) as caught:
        plan.main(["--model", str(tmp_path), *more.split()])
    assert expected in caught.value.code
    assert "\n" not in caught.value.code


@pytest.mark.parametrize(
    "run",
    [
        accuracy.Run("dense", "full", False, 32, 8, stage=1, accumulation=2),
        pytest.param(accuracy.Run("MoE", "full", True, 32, 2), marks=pytest.mark.slow),
    ],
    ids=["dense-rehearsed", "moe-real"],
)
def test_planned_peak_is_within_a_tenth_of_the_measured_one(run, tmp_path):
    flags = accuracy.prepare(run, tmp_path)
    measured = accuracy.measured(run.ranks, flags, tmp_path)
    assert accuracy.planned(run, flags) == pytest.approx(measured, rel=accuracy.TOLERANCE)


@pytest.mark.slow
def test_the_automatic_choice_stays_within_each_ranks_budget():
    assert list(accuracy.automatic([1])) == [True]


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_every_plan_of_the_benchmark_is_within_a_tenth():
    assert not accuracy.main([])


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    [
        {"num_hidden_layers": 6},
        {"num_hidden_layers": 4, "vocab_size": 49152, "tie_word_embeddings": True},
    ],
)
def test_a_base_that_is_kept_costs_its_size_once(shape, tmp_path, monkeypatch):
    wide = {"hidden_size": 2048, "intermediate_size": 6144} | shape
    monkeypatch.setitem(
        accuracy.MODELS, "wide", wide | {"num_attention_heads": 16, "num_key_value_heads": 4}
    )
    flags = accuracy.prepare(
        accuracy.Run("wide", "LoRA", False, 32, 2, more="--memory-budget 9GB"), tmp_path
    )
    args = plan.parse(flags)
    choice, measured = Planner(args, 9e9).choose([3]), accuracy.measured(2, flags, tmp_path)
    base = (tmp_path / "model/model.safetensors").stat().st_size
    print(f"of the base: planned {choice.peak_bytes / base:.3f}, measured {measured / base:.3f}")
    assert choice.kept_units == shape["num_hidden_layers"] + 1 and measured <= 1.2 * base
    assert choice.peak_bytes == pytest.approx(measured, rel=accuracy.TOLERANCE)


@pytest.mark.slow
@needs_standin
def test_a_plan_that_keeps_every_unit_has_the_smaller_passes_that_the_run_then_takes(tmp_path):
    choice, _, real, _ = metal_plans.run(metal_plans.Job.drawn(11), tmp_path, tmp_path)
    assert choice.set_up.offload == "frozen" and choice.passes > 1
    assert choice.peak_bytes == pytest.approx(real, rel=metal_plans.TOLERANCE)


@needs_standin
def test_on_metals_queue_a_run_matches_its_plan_and_holds_its_cache_in_its_budget(tmp_path):
    job = metal_plans.Job("QLoRA", 64, ranks=1, rows=1, tokens=2048, more="", room=3)
    choice, budget, real, with_cache = metal_plans.run(job, tmp_path, tmp_path)
    assert choice.peak_bytes == pytest.approx(real, rel=metal_plans.TOLERANCE)
    assert real < with_cache <= budget
