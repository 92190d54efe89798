import json

import mlx.optimizers as optim
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx_lm import lora
from mlx_lm.tuner.utils import build_schedule

from sharded_lm import plan
from sharded_lm.inputs import config_file, rules
from sharded_lm.inputs.checks import check_batch_size, check_train_or_test
from sharded_lm.inputs.options import DEFAULTS, InputError, parse

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

CONFIG = """\
model: some/model
train: true
zero_stage: 2
batch_size: 8
learning_rate: 0.00001
memory_budget: 24000000000
compute_dtype: bfloat16
units: [model.layers.*.mlp, lm_head]
optimizer: adamw
optimizer_config:
  adamw:
    betas: [0.9, 0.98]
    bias_correction: true
lr_schedule:
  name: cosine_decay
  warmup: 10
  arguments: [0.00001, 1000, 0.0]
lora_parameters:
  rank: 4
  scale: 10.0
  dropout: 0.1
  keys: [self_attn.q_proj]
text_feature: body
hf_dataset:
  - path: some/data
    train_split: train[:90%]
    prompt_feature: question
    config: {name: "2024", num_proc: 2, streaming: false}
"""


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "run.yaml"

    def load(content, *flags, parse=parse):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return parse(["-c", str(path), *flags])

    return load


def as_json(args):
    """Unlike ==, tells 1 from 1.0 and True."""
    return json.dumps(vars(args), sort_keys=True, allow_nan=False)


def message(call, *args, **keywords):
    with pytest.raises(InputError) as caught:
        call(*args, **keywords)
    assert len(str(caught.value).splitlines()) == 1
    return str(caught.value)


def test_defaults_are_mlx_lms_and_ours():
    assert vars(parse([])) == lora.CONFIG_DEFAULTS | {
        "zero_stage": "auto",
        "resume": False,
        "keep_checkpoints": 2,
        "master_dtype": "float32",
        "compute_dtype": None,
        "reduce_dtype": None,
        "max_grad_norm": None,
        "memory_budget": None,
        "timeout": 600,
        "units": None,
        "lean_state": False,
        "trainable": None,
        "offload": "none",
        "offload_dir": None,
        "shares": None,
        "tile_tokens": None,
        "row_shares": None,
        "epochs": None,
        "keep_best": False,
        "train_on": "all",
        "objective": "sft",
        "dpo_beta": 0.1,
    }


def test_defaults_are_copies(load):
    parse([]).lora_parameters["rank"] = 99
    load("optimizer_config: {sgd: {momentum: 0.9}}").optimizer_config["adam"]["eps"] = 1
    assert parse([]).lora_parameters["rank"] == 8
    assert parse([]).optimizer_config["adam"] == {}


def test_our_options_do_not_collide_with_mlx_lms():
    assert not set(DEFAULTS) & {*lora.CONFIG_DEFAULTS, *vars(lora.build_parser().parse_args([]))}


def test_mlx_lms_flags_mean_what_they_do_there():
    flags = (
        "--model a/b --train --data d --fine-tune-type dora --optimizer sgd --mask-prompt "
        "--num-layers -1 --batch-size 6 --iters 7 --val-batches 0 --learning-rate 2e-4 "
        "--steps-per-report 1 --steps-per-eval 2 --grad-accumulation-steps 3 --save-every 5 "
        "--resume-adapter-file w.safetensors --adapter-path out --test --test-batches -1 "
        "--max-seq-length 64 --grad-checkpoint --report-to wandb,swanlab --project-name p --seed 9"
    )
    theirs = vars(lora.build_parser().parse_args(flags.split()))
    assert theirs.items() <= vars(parse(flags.split())).items()


def test_our_flags():
    flags = (
        "--zero-stage auto --resume --keep-checkpoints 0 --master-dtype model --compute-dtype bf16 "
        "--reduce-dtype=FP32 --max-grad-norm 1 --memory-budget 1.5GiB --timeout 30 --units a.* b"
        " --lean-state --trainable c,d --offload All --offload-dir d --shares 16GB,64GB"
        " --row-shares 1:3 --epochs 1.5 --keep-best --tile-tokens 2048 --train-on replies"
        " --objective DPO --dpo-beta 0.5"
    )
    args = parse(flags.split())
    assert [getattr(args, key) for key in DEFAULTS] == [
        *("auto", True, 0, "model", "bfloat16", "float32", 1.0, 3 * 2**29, 30.0),
        *(["a.*", "b"], True, "all", "d", [16e9, 64e9], 2048, ["c", "d"], [1, 3], 1.5, True),
        *("replies", "dpo", 0.5),
    ]


def test_help_gives_the_default_stage(capsys):
    with pytest.raises(SystemExit, match="0"):
        parse(["--help"])
    assert "Default is auto" in " ".join(capsys.readouterr().out.split())


def test_config_gives_the_values_that_mlx_lm_reads(load):
    args = load(CONFIG)
    expected = yaml.safe_load(CONFIG)
    expected["optimizer_config"] = {
        **lora.CONFIG_DEFAULTS["optimizer_config"],
        **expected["optimizer_config"],
    }
    assert {key: getattr(args, key) for key in expected} == expected
    assert not hasattr(args, "prompt_feature")  # mlx-lm would take None for a field's name.
    optim.AdamW(build_schedule(args.lr_schedule), **args.optimizer_config["adamw"])


def test_saved_options_are_a_config(load):
    args = load(CONFIG)
    assert as_json(load(json.dumps(vars(args), indent=4))) == as_json(args)


def test_flags_beat_the_config_which_beats_defaults(load):
    args = load(CONFIG, "--zero-stage", "0", "--compute-dtype", "none")
    assert (args.zero_stage, args.compute_dtype, args.batch_size, args.iters) == (0, None, 8, 1000)


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [("trust_remote_code", "true", True), ("clear_cache_threshold", "2GB", 2 * 10**9)],
)
def test_a_flags_default_does_not_hide_the_config(load, key, written, value):
    assert getattr(load(f"{key}: {written}"), key) == value


def test_the_plans_flags_are_keys_too(load):
    args = load('ranks: "2"\nmemory: [16GB, 24GB]\njson: yes\ndisk: 1GB/s', parse=plan.parse)
    assert (args.ranks, args.memory, args.disk, args.json) == (2, [16e9, 24e9], 1e9, True)
    assert load("ranks: 4", "--ranks", "3", parse=plan.parse).ranks == 3
    assert plan.parse([]).ranks == 2 and not plan.parse([]).json
    assert "24GB" in message(plan.parse, ["--memory", "lots"])
    assert "run.yaml:1: memory" in message(load, "memory: lots", parse=plan.parse)
    assert "'ranks'?" in message(load, "rnaks: 4", parse=plan.parse)


def test_the_table_has_every_option_of_mlx_lms():
    flags = [action for action in lora.build_parser()._actions if action.dest != "help"]
    assert {flag.dest for flag in flags} == rules.RULES.keys()
    assert lora.CONFIG_DEFAULTS.keys() <= rules.RULES.keys() | rules.FILE_ONLY.keys()
    for flag in flags:
        for choice in flag.choices or ():
            assert rules.RULES[flag.dest](choice) == choice


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("zero_stage: 2", 'zero_stage: "2"'),
        ("zero_stage: 2", "Zero-Stage: 2.0"),
        ("0.00001", "1e-5"),
        ("0.00001", '"1E-5"'),
        ("true", '"True"'),
        ("true", "yes"),
        (" ", "\N{NO-BREAK SPACE}"),
        ("24000000000", "24 gb"),
        ("24000000000", "24_000_000_000"),
        ("bfloat16", "BF16"),
        ("optimizer: adamw", "optimizer: AdamW"),
        ("[0.9, 0.98]", '[".9", "0.98"]'),
        ("1000, 0.0]", '"1e3", 0]'),
        ("scale: 10.0", "scale: '10'"),
        ("[self_attn.q_proj]", "self_attn.q_proj"),
        ("[model.layers.*.mlp, lm_head]", "model.layers.*.mlp, lm_head"),
        ("  rank: 4", "  <<: {rank: 4, scale: 1}"),
        ("train: true", "train: true # Why not\n\niters:\nmax_grad_norm: None"),
        ("model: some", "---\nmodel: some"),
        ("false}\n", "false}\n---\n"),
    ],
)
def test_other_spellings_give_the_same_options(load, old, new):
    assert old in CONFIG
    assert as_json(load(CONFIG.replace(old, new))) == as_json(load(CONFIG))


def read_with_warnings(load, content):
    with pytest.warns(RuntimeWarning) as caught:
        args = load(content)
    return args, [str(warning.message) for warning in caught]


def test_keys_that_stock_ignores_get_one_warning_with_what_was_meant(load):
    args, (warning,) = read_with_warnings(
        load,
        'lora_layers: 2\nuse_dora: false\nstage: sft\nrank: 2\n"\\e[2J": 1\n'
        "lora_parameters: {rank: 4, alpha: 16, scale: 4.0, dropout: 0.0}",
    )
    assert (args.num_layers, args.lora_parameters) == (16, dict(rank=4, scale=4, dropout=0))
    assert "lora_layers (did you mean 'num_layers'?), use_dora (" in warning
    assert "lora_parameters.alpha (use 'scale', which is alpha / rank)" in warning
    assert "indent it under 'lora_parameters'" in warning and warning.isprintable()


@pytest.mark.parametrize(
    ("content", "key", "value", "said"),
    [
        ("grad-checkpoint: true", "grad_checkpoint", True, "mlx_lm.lora would ignore it"),
        ("iters: 1\nseed: 0\niters: 2", "iters", 2, ":3: iters: set more than once"),
        ("batch_size: 1\nbatch-size: 2", "batch_size", 1, "it repeats 'batch_size'"),
        ("iters: 0", "iters", 0, "saved untrained"),
        ("seed: 042", "seed", 34, "as octal"),
        ("iters: 5\nepochs: auto\noffload: false\nmax_grad_norm: 0", "offload", "none", "epochs ("),
        ("num_layers: 0", "num_layers", 0, "-1 for that"),
        ("iters: 5\nepochs: 3", "epochs", None, "'iters' is set"),
        ("mask_prompt: 'false'", "mask_prompt", False, "any quoted text as true"),
        ("test_batches: all", "test_batches", 500, "does not use it"),
        ("optimizer_config: {sgd: {nesterov: 7}}", "optimizer", "adam", "does not use it"),
    ],
)
def test_what_stock_takes_is_taken_with_a_warning(load, content, key, value, said):
    args, (warning,) = read_with_warnings(load, content)
    assert getattr(args, key) == value and said in warning


def test_stocks_abbreviations_work():
    args = parse(["--batch", "3", "--it=7", "--resume", "w.safetensors"])
    assert (args.batch_size, args.iters) == (3, 7)
    assert (args.resume, args.resume_adapter_file) == (False, "w.safetensors")


def test_all_errors_come_in_one_run(load):
    with pytest.raises(InputError) as caught:
        load("iters: x\nzero_stag: 1\nlora_parameters: {rank: 0, dropout: 2}", "--seed=x")
    places = ["--seed", ":1: iters", ":2: zero_stag", ".rank", ".dropout"]
    assert [place in line for place, line in zip(places, caught.value.problems)] == [True] * 5


def test_names_stay_as_written(load):
    args = load("project_name: no\nadapter_path: 1.10\nmodel: 2024-01-01\nunits: 'layers.[0,1]'")
    assert (args.project_name, args.adapter_path, args.model) == ("no", "1.10", "2024-01-01")
    assert args.units == ["layers.[0,1]"]


def test_partial_sections_keep_the_other_defaults(load):
    assert load("lora_parameters: {rank: 2}").lora_parameters == dict(rank=2, dropout=0, scale=20)
    assert load("# Nothing yet\n").iters == 1000


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("iters: 1\nzero_stag: 3", ":2: zero_stag: unknown key; did you mean 'zero_stage'?"),
        (
            "lora_parameters:\n  rnak: 4",
            ":2: lora_parameters.rnak: unknown key; did you mean 'rank'",
        ),
        ("lora_parameters: {alpha: 16}", "use 'scale', which is alpha / rank"),
        (
            "optimizer: adamw\noptimizer_config: {adamw: {weight_decy: 0}}",
            "did you mean 'weight_decay'",
        ),
        ("optimizer_config: {adam: {betas: 0.9}}", "two numbers"),
        ("stage: 2", "did you mean 'zero_stage'?"),
        ("lean_stat: true", "did you mean 'lean_state'?"),
        ("shares: 1,0", "above 0 for each rank"),
        ("zero_stage: 4", "expected 0, 1, 2, 3 or auto, found '4'"),
        ("zero_stage: true", "expected 0, 1, 2, 3 or auto"),
        ("batch_size: 0", ":1: batch_size: expected a whole number, 1 or more"),
        ("batch_size: 2.5", "whole number"),
        ("batch_size: [4]", "found a list"),
        ("save_every: 0", "1 or more"),
        ("iters: 1,000", "without separators"),
        ("iters: 1.000", "without separators"),
        ("learning_rate: 0,001", "no commas"),
        ("learning_rate: .nan", "expected a number"),
        ("learning_rate: 1e999", "expected a number"),
        ("timeout: 0", "above 0"),
        ("max_grad_norm: -1", "above 0"),
        ("keep_checkpoints: -1", "0 or more"),
        ("memory_budget: 0", "above 0"),
        ("master_dtype: bf16", "one of float32, model"),
        ("fine_tune_type: qlora", "one of lora, dora, full"),
        ("train: maybe", "true or false"),
        ("resume: out/adapters.safetensors", "--resume-adapter-file"),
        ("units: []", "one item or more"),
        ("lr_schedule: {name: cosine_decay}", "'arguments' is missing"),
        ("lr_schedule: {name: cosine_decay, arguments: [1]}", "takes [init, decay_steps, end]"),
        ("hf_dataset: {name: a/b}", "with 'path'"),
        ("model: \u201ca/b\u201d", "straight quotes"),
        ("- iters: 1", "'key: value' lines"),
        ("iters: 1\n---\nseed: 1", ":3: a second YAML document"),
        ("lora_parameters:\n\trank: 4", "use spaces, not tabs"),
        ("seed: 1\nmodel: 'a\niters: 1\n", ":2: not valid YAML"),
        ("```yaml\niters: 1\n```", "remove the Markdown backticks"),
        ("units: [*.mlp]", "put quotes"),
        ("model: !include other.yaml", "tag '!include' is not supported"),
        (b"seed: 1\nmodel: caf\xe9\n", ":2: not valid UTF-8"),
        ("seed: 1\nmodel: \x07", ":2: YAML does not allow the character U+0007"),
        ('model: "\\UFFFFFFFF"', "not valid YAML"),
    ],
)
def test_a_bad_config_names_the_place_and_the_fix(load, content, expected):
    found = message(load, content)
    assert "run.yaml" in found
    assert expected in found


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--zero-stag 3", "did you mean --zero-stage?"),
        ("--zero_stage=3", "did you mean --zero-stage?"),
        ("--btach-size 3", "did you mean --batch-size?"),
        ("--epochs 2 --iters 3", "give only one"),
        ("--lr 1", "did you mean --learning-rate?"),
        ("--lr-schedule x", "only in the --config file"),
        ("--batch-size 0", "--batch-size: expected a whole number, 1 or more"),
        ("--iters", "expected one argument"),
        ("--memory-budget 3XB", "such as 24GB"),
        ("run.yaml", "put --config before it"),
        ("-c no/such.yaml", "no/such.yaml: cannot be read"),
    ],
)
def test_a_bad_flag_names_the_fix(flags, expected):
    assert expected in message(parse, flags.split())


@pytest.mark.parametrize(
    "content",
    [
        "#" * (config_file.MAX_BYTES + 1),
        "units: [" + "a," * config_file.MAX_VALUES + "a]",
        "units: " + "[" * 100_000,
        "units: &a [*a]",
        "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(20)),
    ],
    ids=["bytes", "values", "depth", "cycle", "aliases"],
)
def test_past_a_limit_is_refused(load, content):
    assert "over the limit" in message(load, content)


def test_train_or_test_is_a_separate_check():
    assert "--train or --test" in message(check_train_or_test, parse([]))
    check_train_or_test(parse(["--train"]))
    check_train_or_test(parse(["--test"]))


def test_an_uneven_batch_names_the_nearest_even_ones():
    check_batch_size(6, 3)
    assert message(check_batch_size, 4, 3).endswith("use 3 or 6")
    assert message(check_batch_size, 4, 8).endswith("use 8")


def test_sizes():
    def parse_size(size):
        return parse([f"--clear-cache-threshold={size}"]).clear_cache_threshold

    sizes = ["24GB", "24G", "1.1 MB", "2KiB", "1e9", 512, 2e9]
    expected = [24 * 10**9, 24 * 10**9, 1_100_000, 2048, 10**9, 512, 2 * 10**9]
    assert [parse_size(size) for size in sizes] == expected
    for bad in ("", "GB", "-1GB", "1,5GB", "0.5", "inf", "1e999"):
        assert "such as 24GB" in message(parse_size, bad)


@seeded
@given(
    st.fixed_dictionaries(
        {},
        optional={
            "zero_stage": st.sampled_from([0, 1, 2, 3, "auto"]),
            "batch_size": st.integers(1, 10**9),
            "learning_rate": st.floats(0, 10),
            "max_grad_norm": st.floats(1e-9, 1e9),
            "memory_budget": st.integers(1, 2**60),
            "grad_checkpoint": st.booleans(),
            "adapter_path": st.text("a\xe9\u65e5019_./", min_size=1, max_size=8),
        },
    ),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n", "  # Note\n"]),
    st.sampled_from(["", '"', "'"]),
    st.sampled_from(["_", "-"]),
)
def test_any_spelling_reads_back_its_values(load, options, encoding, newline, quote, dash):
    lines = [f"{k.replace('_', dash)}: {quote}{v}{quote}{newline}" for k, v in options.items()]
    args = load("".join(lines).encode(encoding))
    expected = parse([])
    vars(expected).update(options, config=args.config)
    assert as_json(args) == as_json(expected)


@settings(seeded, max_examples=200)
@given(
    st.integers(0, len(CONFIG)),
    st.integers(0, 12),
    st.binary(max_size=3) | st.text(":-[]{}&*!|>'\"#%?,<~\\ \t\n019e.", max_size=4).map(str.encode),
)
def test_a_damaged_config_is_read_or_refused_by_place(load, start, length, insert):
    clean = CONFIG.encode()
    try:
        as_json(load(clean[:start] + insert + clean[start + length :]))
    except InputError as error:
        assert "run.yaml" in str(error)
        assert all("run.yaml" in line for line in str(error).splitlines())
