from sharded_lm import lora
from tests.support.tiny_model import DATA, write_model


def test_planning_runs_no_file_of_the_current_folder(tmp_path, monkeypatch, capsys):
    model = write_model(tmp_path / "model", num_hidden_layers=1)
    (tmp_path / "tokenize.py").write_text("open('ran', 'w').close()\n")
    monkeypatch.chdir(tmp_path)
    flags = "--train --iters 1 --batch-size 1 --val-batches 0 --num-layers -1 --memory-budget 1GB"
    lora.run(["--model", str(model), "--data", str(DATA), *flags.split()])
    assert "it will peak at" in capsys.readouterr().out
    assert not (tmp_path / "ran").exists()
