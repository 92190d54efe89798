"""The model of time, the advice that follows from it, and what a run says of its plan."""

import json
from dataclasses import replace

import pytest

from examples.benchmarks.popular import MODELS
from sharded_lm import lora, plan
from sharded_lm.planning import alternatives, whole_run
from sharded_lm.planning.planner import _GRAPH_BYTES_A_BLOCK, MARGIN, Planner
from sharded_lm.training.expected import Comparison, Expected
from sharded_optim.integration import Speeds
from sharded_optim.testing import run_ranks
from tests.lm.planning.test_plan import FULL, SMALL, options, write_headers
from tests.support.marks import slow
from tests.support.planning import peak
from tests.support.tiny_model import DATA, write_model

# So slow that nothing but products counts.
SLOW = Speeds.of_a_mac(1e-6)
GIGABIT = 1e9 / 8


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    write_headers(folder, "BF16", **SMALL | {"num_hidden_layers": 20}, max_position_embeddings=64)
    return folder


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    (folder / "config.json").write_text(json.dumps(MODELS["Qwen3-4B"]))
    return folder


def times(args, stage, link=GIGABIT, speeds=SLOW):
    planner = Planner(args, 0, (), link, [speeds])
    return planner.times(planner.given(stage))


@pytest.mark.parametrize(
    ("more", "products"),
    [("", 3), ("--grad-checkpoint", 4), ("--tile-tokens 32 --grad-accumulation-steps 3", 3 * 4)],
)
def test_compute_is_that_of_every_block_though_few_are_traced(deep, more, products):
    args = options(deep, f"{FULL} --batch-size 2 --max-seq-length 33 {more}")
    weights = 20 * (4 * 256 * 256 + 3 * 256 * 768)
    # Computed again, a block's last product is not needed.
    flops = times(args, 3).compute * 1e6 / (2 * 32 * weights)
    assert flops == pytest.approx(products, rel=0.07)


def test_experts_take_their_own_speed_for_the_tokens_that_use_them(tmp_path):
    experts = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
    write_model(tmp_path, **SMALL | experts | {"num_hidden_layers": 2})
    args = options(tmp_path, f"{FULL} --batch-size 2 --max-seq-length 33")
    fast = Speeds.of_a_mac(1e3)
    slow_experts = replace(fast, rates=fast.rates | {"experts 4": 1})
    weights = 2 * 2 * 3 * 256 * 768
    # The third product, for the weights' gradient, takes an expert's rows together.
    flops = times(args, 3, speeds=slow_experts).compute
    assert flops == pytest.approx(2 * 2 * 32 * weights, rel=0.01)


def test_a_gpu_hides_transfers_behind_compute_and_a_cpu_does_not(deep):
    args = options(deep, f"{FULL} --batch-size 2 --max-seq-length 33")
    gpu, cpu = (times(args, 3, 3e4, replace(SLOW, overlaps=both)) for both in (True, False))
    assert cpu.total == pytest.approx(cpu.compute + cpu.link, rel=0.01)
    assert max(gpu.compute, gpu.link) <= gpu.total < 0.7 * cpu.total
    assert (gpu.bound_by, times(args, 3, 1e3).bound_by) == ("compute", "link")


def test_a_runs_time_follows_its_usual_rows_and_its_memory_the_longest(tmp_path):
    model = write_model(tmp_path / "model")
    rows = [json.dumps({"text": "~" * length}) + "\n" for length in [30] * 99 + [250]]
    (tmp_path / "train.jsonl").write_text("".join(rows))
    args = options(model, f"--data {tmp_path} --ranks 1 --batch-size 1 --num-layers -1")
    planner = Planner(args, 0, speeds=[SLOW])
    usual, longest = (p.times(p.given(2)) for p in (planner, planner.for_rows_of(250)))
    assert planner.longest == 257 and usual.total < longest.total / 3
    assert planner.workload.share_within(64) == pytest.approx(0.98, abs=0.01)


@pytest.mark.parametrize(
    ("dtype", "more", "stage"),
    [
        ("BF16", "--ranks 1", 1),
        ("BF16", "--ranks 1 --tile-tokens 32", 2),
        ("BF16", "--ranks 2", 2),
        ("F16", "--ranks 1", 2),  # Its loss must be scaled.
    ],
)
def test_one_machine_trains_adapters_with_no_proxies(dtype, more, stage, tmp_path):
    write_headers(tmp_path, dtype, **SMALL | {"num_hidden_layers": 2})
    args = options(tmp_path, f"--num-layers 1 --batch-size 2 --max-seq-length 33 {more}")
    assert Planner(args, 1e9).choose().set_up.stage == stage
    if stage == 1:  # A config alone may name another dtype than the weights have.
        (tmp_path / "model.safetensors").unlink()
        assert Planner(args, 1e9).choose().set_up.stage == 2


@pytest.mark.slow
def test_the_choice_folds_where_the_link_is_slow_and_only_as_far_as_fits(deep):
    args = options(deep, f"{FULL} --batch-size 2 --max-seq-length 65 --grad-accumulation-steps 256")

    def choose(budget, link):
        planner.budget, planner.link_rate = budget, link
        return planner.choose([2, 3])

    planner = Planner(args, 0, args.free, speeds=[Speeds.of_a_mac(0.01)])
    assert choose(1e9, 1e13).set_up.tile_tokens is None
    roomy = choose(4e9, 1e6).set_up
    assert (roomy.tile_tokens, roomy.fold) == (64, 256)
    graphs = 15 * 20 * _GRAPH_BYTES_A_BLOCK
    least = peak(args, 3, tile_tokens=64, fold=16).total * MARGIN + graphs + 1
    # Stage 2 sends less in each pass, and so may be faster with shorter folds.
    fastest, tight = choose(least, 1e6), planner.choose([3])
    assert 16 <= tight.set_up.fold < 256 and tight.peak_bytes * MARGIN <= least
    assert fastest.seconds <= tight.seconds and fastest.peak_bytes * MARGIN <= least


@pytest.mark.long
@pytest.mark.parametrize(("tokens", "tile"), [(64, 64), slow(512, 256)])
def test_one_fold_is_chosen_where_a_sum_of_gradients_would_not_fit(deep, tokens, tile):
    job = f"{FULL} --batch-size 2 --max-seq-length {tokens + 1} --grad-accumulation-steps 2"
    args = options(deep, f"{job} --grad-checkpoint")
    planner = Planner(args, 0, args.free)
    unfolded, folded = (peak(args, 3, tile_tokens=tile, fold=n, recomputes=False) for n in (1, 2))
    assert folded.total < unfolded.total
    too_much = unfolded.total
    if tile < tokens:
        too_much = min(too_much, peak(args, 3, tile_tokens=tokens, fold=2, recomputes=False).total)
    between = (folded.total + too_much) / 2
    planner.budget = between * MARGIN + 20 * _GRAPH_BYTES_A_BLOCK
    choice = planner.choose([2, 3])
    assert (choice.set_up.tile_tokens, choice.set_up.fold) == (tile, 2)
    assert planner.peak(planner.leanest()).total < between


def test_a_4b_tune_with_eight_micro_batches_moves_each_weight_once(qwen):
    job = f"{FULL} --grad-accumulation-steps 8 --tile-tokens 2048"
    two = options(qwen, f"{job} --batch-size 2")
    one = options(qwen, f"{job} --batch-size 1 --ranks 1 --offload all --lean-state")
    two, one = Planner(two), Planner(one)
    assert two.costs(two.given(3)).bytes_sent <= 12e9
    assert one.costs(one.given(3)).disk.written <= 30e9
    assert two.costs(replace(two.given(3), tile_tokens=None)).bytes_sent > 90e9


@pytest.mark.slow
@pytest.mark.parametrize("accumulation", [1, 8])
def test_beside_a_laptop_on_gigabit_the_larger_mac_is_advised_alone(qwen, accumulation):
    job = f"{FULL} --batch-size 2 --grad-accumulation-steps {accumulation}"
    args = options(qwen, f"{job} --memory 18GB,48GB")
    planner = Planner(args, args.memory, args.free, GIGABIT, list(map(Speeds.of_a_mac, (4, 15))))
    assert alternatives.ways(planner)[0].machines == [1]


def planned(model, more, capsys):
    plan.main(["--model", str(model), *f"{FULL} --batch-size 4 --max-seq-length 33 {more}".split()])
    return capsys.readouterr().out


@pytest.mark.long
def test_the_answer_comes_first_and_other_ways_follow(deep, capsys):
    text = planned(deep, "--memory 1GB,2GB --tflops 0.01,0.03 --link wifi", capsys)
    answer, others, _ = text.partition("Other ways:")
    assert "are on the 2.00 GB machine alone" in answer and "for 1,000 updates" in answer
    assert others and "stage 0" not in answer and "sends" not in answer
    assert "2 machines over Thunderbolt" in text


@pytest.mark.slow
def test_two_machines_are_advised_where_the_link_keeps_up(deep, capsys):
    result = json.loads(planned(deep, "--memory 1GB,2GB --tflops 1e-4,1.5e-4 --json", capsys))
    advice = result["advice"]
    assert (advice["machines"], advice["rank_0"], advice["bound_by"]) == ([0, 1], 1, "compute")
    assert advice["seconds_in_all"] > 1000 * advice["seconds_per_update"] > 0
    assert all(way["seconds_per_update"] for way in result["alternatives"])


@pytest.mark.parametrize(
    ("text", "rate"),
    [
        ("1Gbit", 117.5e6),
        ("2.5 gbit/s", 293.75e6),
        ("100Mbps", 11.75e6),
        ("500MB/s", 5e8),
        ("Wi-Fi", 25e6),
    ],
)
def test_links_are_read_as_people_write_them(text, rate):
    assert plan.parse(["--link", text]).link == pytest.approx(rate)


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("--link 1GB", "such as 1Gbit"),
        ("--link 1Gb/s", "such as 1Gbit"),
        ("--link 0Gbit", "such as 1Gbit"),
        ("--disk fast", "such as 3GB/s"),
        ("--tflops 0", "above 0"),
        ("--tflops 1,2,3 --ranks 2", "3 speeds for 2 ranks"),
    ],
)
def test_a_wrong_speed_is_one_line(more, expected):
    with pytest.raises(SystemExit, match=expected):
        plan.main(more.split())


@pytest.mark.slow
def test_writes_that_would_wear_the_ssd_are_warned_of(deep, tmp_path, capsys, monkeypatch):
    job = "--ranks 1 --offload all --tflops 4 --iters"
    assert "TB, which is" in planned(deep, f"{job} 100000", capsys)
    assert not whole_run.wear_warning(1e12)
    monkeypatch.setattr(whole_run, "_LIFE_OF_512_GB", 1e6)
    flags = f"--train {FULL} --zero-stage 3 --offload all --iters 1 --batch-size 1 --val-batches 0"
    places = ["--model", write_model(tmp_path / "model"), "--data", DATA]
    lora.run([*flags.split(), *map(str, places), "--adapter-path", str(tmp_path / "out")])
    said = capsys.readouterr().out
    assert "warning  this run will write" in said and " peak " in said
    assert "sent" not in said and "ranks" not in said


def test_a_run_says_once_when_it_is_well_past_its_plan(capsys):
    comparison = Comparison(Expected([100e6], seconds_per_update=60))
    for updates, seconds in ((1, 500), (2, 560), (5, 800)):
        comparison.memory([109e6])
        comparison.time(updates, seconds)
    assert not capsys.readouterr().out
    for updates in (6, 7):
        comparison.memory([111e6])
        comparison.time(updates, 200 * updates)
    memory, time = capsys.readouterr().out.splitlines()
    assert "111.00 MB, where the plan said 100.00 MB" in memory and "plan said 60 s" in time


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_test_alone_reads_from_the_disk_what_does_not_fit(ranks, tmp_path, capsys):
    model = write_model(tmp_path, hidden_size=64, intermediate_size=256, num_hidden_layers=24)
    flags = f"--model {model} --data {DATA} --test --adapter-path= --batch-size 2 --test-batches 1"

    def said(budget):
        run_ranks(ranks, lambda _: lora.run([*flags.split(), "--memory-budget", budget]))
        text = capsys.readouterr().out
        return "from the disk" in text, text.partition("Test loss")[2].splitlines()[0]

    on_disk, loss = said("2.5MB")
    assert on_disk and said("1GB") == (False, loss)
    with pytest.raises(ValueError, match="Running it needs"):
        said("100kB")
