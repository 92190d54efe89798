"""A run's folder as a whole: one live run at a time, and no earlier result overwritten.

Only rank 0 calls these.
"""

import contextlib
import itertools
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlx.nn import Module

from sharded_lm.compat.adapters import adapter_config
from sharded_lm.inputs import peft
from sharded_lm.inputs.errors import InputError
from sharded_lm.training import display
from sharded_optim.integration import files, locked, warn

CONFIG, METRICS, PLOT = "adapter_config.json", "metrics.jsonl", "losses.png"
CHECKPOINTS, BEST = "checkpoints", "best"
# In `BEST`, written last: the iteration and validation loss of the weights beside it.
BEST_LABEL = "validation.json"


def check_writable(folder: Path) -> None:
    with files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"0")


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    if peft.holds_adapters(folder):
        raise InputError(
            f"{folder} holds PEFT's adapters, whose {CONFIG} this run would overwrite; choose "
            "another adapter_path, and to start from them name that folder as resume_adapter_file"
        )
    check_writable(folder)
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(locked(folder))
        except BlockingIOError:
            raise OSError(
                f"Another run is using {folder}. Wait for it, or choose another adapter_path."
            ) from None
        except OSError:  # Some network shares cannot.
            warn(f"{folder} cannot be locked, so take care that no other run uses it meanwhile.")
        yield


def weights_path(adapter_file: str | Path) -> Path:
    return Path(f"{str(adapter_file).removesuffix('.safetensors')}.safetensors")


def saved_checkpoints(folder: Path) -> list[Path]:
    found = (p for p in folder.glob(f"{CHECKPOINTS}/*") if p.name.isdecimal() and p.is_dir())
    return sorted(found, key=lambda path: int(path.name))


def best_iteration(folder: Path) -> int | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return int(json.loads((folder / BEST / BEST_LABEL).read_bytes())["iteration"])
    return None


def unused_name(folder: Path, stem: str) -> Path:
    names = (folder / f"{stem}-{number}" for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def set_earlier_run_aside(weights: Path, start: str | None = None) -> None:
    """Into a folder that loads and resumes as it is. This run loads the file `start`."""
    folder = weights.parent
    results = [folder / CHECKPOINTS] if saved_checkpoints(folder) else []
    results += [folder / BEST] if (folder / BEST / weights.name).exists() else []
    results += filter(Path.is_file, {weights, *folder.glob("[0-9]*_adapters.safetensors")})
    if not results:
        return
    aside = unused_name(folder, "earlier")
    with files.writing(aside):
        aside.mkdir()
        if (folder / CONFIG).exists():
            shutil.copyfile(folder / CONFIG, aside / CONFIG)
        for path in [*results, *filter(Path.exists, (folder / METRICS, folder / PLOT))]:
            files.publish(path, aside / path.name)
        # The same command must work again, if this run dies before it saves.
        if start and not (gone := Path(start).resolve()).exists():
            gone.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(aside / gone.relative_to(folder.resolve()), files.partial_of(gone))
            files.publish(files.partial_of(gone), gone)
    display.say("note", f"moved an earlier run's results to {aside}")
    display.say("note", f"to use them, pass --adapter-path {aside}, and --resume to go on training")


def keep_later_weights(weights: Path, iteration: int) -> None:
    """A resumed run that ends at `iteration` must not overwrite those of one that got further."""
    folder = weights.parent
    if weights.exists() and any(row["iteration"] > iteration for row in metrics_rows(folder)):
        aside = unused_name(folder, "earlier")
        with files.writing(aside):
            aside.mkdir()
            for path in filter(Path.exists, (folder / CONFIG, folder / METRICS)):
                shutil.copyfile(path, aside / path.name)
            files.publish(weights, aside / weights.name)
        display.say("note", f"moved {weights.name} to {aside}, since its run had got further")


def metrics_rows(folder: Path) -> Iterator[dict[str, Any]]:
    path = folder / METRICS
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError, KeyError, TypeError):  # Torn by a kill.
            if (row := json.loads(line))["iteration"] >= 0:
                yield row


def write_adapter_config(model: Module, adapter_file: str | Path) -> None:
    """What mlx-lm needs to load the weights. Other keys in the file are kept."""
    path, config = Path(adapter_file).with_name(CONFIG), adapter_config(model)
    if config is None:
        warn(
            "mlx-lm cannot describe these adapters, so no adapter_config.json is written. Load the "
            "weights with load_weights(file, strict=False) into a model that is set up as this one."
        )
        return
    with contextlib.suppress(OSError, ValueError, TypeError):
        config = json.loads(path.read_bytes()) | config
    files.write_text(path, json.dumps(config, indent=4, sort_keys=True))
