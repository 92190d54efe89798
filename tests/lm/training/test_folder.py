"""What a person finds in a run's folder and on the screen."""

import datetime
import json
import re
import shutil

import matplotlib.colors
import matplotlib.image
import mlx_lm
import pytest
from mlx_lm.tuner import trainer

from sharded_lm import lora
from sharded_lm.inputs.errors import InputError
from sharded_lm.training import plot
from sharded_optim import CheckpointError
from sharded_optim.checkpoint import manifest
from tests.lm.training.test_resume import metrics, run
from tests.support.checkpoints import raw
from tests.support.tiny_model import DATA


def config(folder, text):
    (folder / "run.yaml").write_text(text)
    return f"-c {folder / 'run.yaml'}"


def test_metrics_hold_every_loss_with_its_time_and_are_plotted(command, capsys):
    out = command("--iters 4 --steps-per-report 2 --steps-per-eval 1 --test", ranks=2)
    said, rows = capsys.readouterr().out, metrics(out)
    assert [list(row["validations"]) for row in rows] == [["0", "1"], ["2", "4"]]
    assert f"iter 4/4  val  {rows[1]['val_loss']:6.3f}" in said
    assert f"{rows[1]['val_loss']:.3f} at the end" in said
    assert f"Test loss {rows[1]['test_loss']:.3f}" in said
    times = [datetime.datetime.fromisoformat(row["time"]) for row in rows]
    assert times[0] <= times[1] <= datetime.datetime.now(datetime.UTC)
    colours = {
        tuple(pixel)
        for pixel in matplotlib.image.imread(out / "losses.png")[..., :3]
        .reshape(-1, 3)
        .round(2)
        .tolist()
    }
    assert all(
        any(c == pytest.approx(matplotlib.colors.to_rgb(name), abs=0.01) for c in colours)
        for name in ("C0", "C1", "C2")
    )


def test_the_plot_has_a_title_and_marks_resumes_and_the_best_weights(command, model, monkeypatch):
    figures, real = [], plot.figure_of
    monkeypatch.setattr(plot, "figure_of", lambda *a: figures.append(real(*a)) or figures[-1])
    for iters in (2, 4):
        out = command(f"--iters {iters} --steps-per-eval 1 --keep-best --resume", out=r"$\oops$")
    (axes,) = figures[-1].axes
    marks = {line.get_label(): list(line.get_xdata()) for line in axes.lines}
    best = json.loads((out / "best/validation.json").read_text())["iteration"]
    assert (marks["resumed"], marks["best weights"]) == ([2, 2], [best])
    assert axes.get_title() == rf"{model.name} (folder: $\oops$)"


def test_a_resumed_run_shows_true_iterations_and_the_time_left(command, capsys):
    command("--iters 2")
    capsys.readouterr()
    command("--iters 4 --resume")
    said = capsys.readouterr().out
    assert re.findall(r"iter (\d)/4  loss .* █+░* +(\d+)%  0:00:\d\d left", said) == [
        ("3", "75"),
        ("4", "100"),
    ]
    assert "train_loss" not in said


def test_epochs_are_passes_over_the_data(command):
    out = command("--epochs 0.3 --batch-size 8 --grad-accumulation-steps 2")
    assert metrics(out)[-1]["iteration"] == 4  # 0.3 of eight batches, up to a whole update.
    assert json.loads((out / "adapter_config.json").read_text())["iters"] == 4


def test_the_best_weights_are_kept_across_a_resume(command, model):
    flags = "--keep-best --steps-per-eval 1 --save-every 1 --val-batches -1"
    command(f"{flags} --iters 3")
    out = command(f"{flags} --iters 6 --resume --learning-rate 30")
    losses = {int(k): v for row in metrics(out) for k, v in row["validations"].items()}
    assert min(losses, key=losses.get) == 3 < max(losses)
    assert json.loads((out / "best/validation.json").read_text())["iteration"] == 3
    assert raw(out / "best/adapters.safetensors") == raw(out / "0000003_adapters.safetensors")
    mlx_lm.load(str(model), adapter_path=str(out / "best"))


def test_other_validation_data_starts_a_new_contest(command, model, tmp_path, capsys):
    data = shutil.copytree(DATA, tmp_path / "data")
    flags = "--keep-best --steps-per-eval 1 --val-batches -1 --resume"
    out = command(f"{flags} --iters 2", data=data, ranks=2)
    before = raw(out / "best/adapters.safetensors")
    label = json.loads((out / "best/validation.json").read_text())
    (out / "best/validation.json").write_text(json.dumps(label | {"val_loss": 0.0}))
    command(f"{flags} --iters 3", data=data, ranks=2)
    assert raw(out / "best/adapters.safetensors") == before
    assert "starts anew" not in capsys.readouterr().out

    shutil.copyfile(data / "test.jsonl", data / "valid.jsonl")
    command(f"{flags} --iters 4", data=data, ranks=2)
    assert capsys.readouterr().out.count("best/ starts anew") == 1
    assert json.loads((out / "best/validation.json").read_text())["iteration"] == 4
    assert raw(out / "earlier-1/adapters.safetensors") == before
    mlx_lm.load(str(model), adapter_path=str(out / "earlier-1"))


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize(("change", "named"), [("scale: 5", "scale"), ("rank: 2", "lora_a")])
def test_resume_refuses_other_adapters(change, named, released, command, tmp_path):
    out = command("--iters 1")
    if released:  # Whose checkpoints did not hold the scale.
        fields = manifest.read(path := out / "checkpoints/0000001" / manifest.NAME)
        del fields["extra"]["sharded_lm"]["adapter_scales"], fields["manifest_sha256"]
        path.write_text(manifest.text_of(fields))
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    with pytest.raises(CheckpointError, match=named):
        command(f"--iters 2 --resume {config(tmp_path, f'lora_parameters: {{{change}}}')}")
    assert {path: path.read_bytes() for path in out.rglob("*") if path.is_file()} == before


def test_resume_names_other_data_of_as_many_rows(command, tmp_path, capsys):
    data = shutil.copytree(DATA, tmp_path / "data")
    command("--iters 1")
    command("--iters 2 --resume", data=data)
    assert "differs from" not in capsys.readouterr().out
    (data / "train.jsonl").write_text((DATA / "train.jsonl").read_text().replace("amber", "umber"))
    command("--iters 3 --resume", data=data)
    assert "differs from the checkpoint's" in capsys.readouterr().out
    command("--iters 4 --resume --max-seq-length 9", data=data)
    assert "differs from the checkpoint's" in capsys.readouterr().out


def test_a_resume_that_ends_earlier_keeps_the_later_weights(command):
    command("--iters 1")
    later = raw(command("--iters 2 --resume --keep-checkpoints 0") / "adapters.safetensors")
    assert raw(command("--iters 1 --resume") / "earlier-1/adapters.safetensors") == later


def test_earlier_weights_keep_their_config_until_they_are_replaced(command, tmp_path, monkeypatch):
    out = command("--iters 1")
    before = (out / "adapter_config.json").read_text()
    flags = f"--iters 1 --resume-adapter-file {out / 'adapters.safetensors'} "
    flags += config(tmp_path, "lora_parameters: {scale: 2}")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(trainer, "train", lambda **_: 1 / 0)
        command(flags)
    assert (out / "adapter_config.json").read_text() == before
    assert (
        json.loads((command(flags) / "adapter_config.json").read_text())["lora_parameters"]["scale"]
        == 2
    )


def test_the_disks_state_may_lie_in_the_runs_own_folder(command, tmp_path):
    assert metrics(command(f"--iters 1 --offload all --offload-dir {tmp_path / 'out'}"))


@pytest.mark.parametrize("stage", [0, 3])
def test_going_on_from_a_file_in_the_same_folder_keeps_the_earlier_run(stage, command):
    out = command("--iters 1 --save-every 1")
    first, file = raw(out / "adapters.safetensors"), out / "0000001_adapters.safetensors"
    command(f"--iters 1 --zero-stage {stage} --resume-adapter-file {file}")
    assert raw(out / "earlier-1/adapters.safetensors") == raw(file) == first
    assert raw(out / "adapters.safetensors") != first


@pytest.mark.long
def test_only_a_model_with_batch_norm_hears_of_it(command, tmp_path, capsys, recwarn):
    for iters in (1, 2):
        command(f"--iters {iters} --resume", ranks=2)
    assert "BatchNorm" not in capsys.readouterr().out + str([w.message for w in recwarn])
    for iters in (1, 2):
        run(tmp_path / "tiny", ranks=2, iters=iters, resume=True)
    assert "BatchNorm" in capsys.readouterr().out


def test_keys_that_name_no_layer_are_named(command, tmp_path):
    with pytest.raises(InputError, match=r"keys names no layer.*self_attn\.q_proj"):
        command(config(tmp_path, "lora_parameters: {keys: [q_proj]}"))


def test_errors_in_keys_paths_and_data_come_together(tmp_path):
    (tmp_path / "train.jsonl").write_text("{broken")
    flags = config(tmp_path, f"train: true\niters: x\nmodel: ./no/such\ndata: {tmp_path}")
    with pytest.raises(InputError) as caught:
        lora.run(flags.split())
    expected = ["iters", "no folder", "train.jsonl:1"]
    assert [word in line for word, line in zip(expected, caught.value.problems)] == [True] * 3


@pytest.mark.parametrize(("threshold", "clears"), [("0", True), ("1TB", False)])
def test_the_clear_cache_threshold_reaches_the_trainer(threshold, clears, command, monkeypatch):
    thresholds = []
    monkeypatch.setattr(trainer, "_clear_cache", thresholds.append)
    command(f"--iters 1 --clear-cache-threshold {threshold}")
    assert (thresholds[-1] == 0) == clears


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "offload"), [("lora", "frozen"), ("full", "all"), ("dora", "all --lean-state")]
)
def test_the_command_offloads(kind, offload, command, model, tmp_path):
    flags = f"--fine-tune-type {kind} --iters 2 --test --offload-dir {tmp_path / 'disk'} --offload"
    want = command(f"{flags} {offload.replace('all', 'none').replace('frozen', 'none')}", "want", 2)
    got = command(f"{flags} {offload}", "got", 2)
    assert raw(got / "adapters.safetensors") == raw(want / "adapters.safetensors")
    assert metrics(got)[-1]["test_loss"] == metrics(want)[-1]["test_loss"]
    assert (tmp_path / "disk").is_dir()
