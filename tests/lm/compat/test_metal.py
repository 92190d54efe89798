"""An error of Metal that the user can cure comes with its cure."""

import pytest
from mlx_lm.tuner import trainer

from sharded_lm import lora
from tests.support.tiny_model import DATA, write_model

KILLED = (
    "[METAL] Command buffer execution failed: Impacting Interactivity "
    "(0000000e:kIOGPUCommandBufferCallbackErrorImpactingInteractivity)."
)


@pytest.fixture
def train_and_meet(tmp_path, monkeypatch):
    def train(message):
        def fail(*_, **__):
            raise RuntimeError(message)

        monkeypatch.setattr(trainer, "train", fail)
        places = [
            f"--model={write_model(tmp_path / 'model')}",
            f"--adapter-path={tmp_path / 'out'}",
        ]
        lora.main([*places, f"--data={DATA}", "--train", "--zero-stage=3", "--num-layers=1"])

    return train


def test_a_run_that_macos_stops_for_the_displays_sake_names_the_cure(train_and_meet, capsys):
    with pytest.raises(SystemExit, match="1"):
        train_and_meet(KILLED)
    (line,) = capsys.readouterr().err.splitlines()
    assert KILLED in line and "AGX_RELAX_CDM_CTXSTORE_TIMEOUT=1" in line


def test_any_other_error_is_left_as_it_is(train_and_meet):
    with pytest.raises(RuntimeError, match=r"^Out of luck$"):
        train_and_meet("Out of luck")
