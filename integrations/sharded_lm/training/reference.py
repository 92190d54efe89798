"""DPO's reference: each pair's gap under the starting weights, kept in the run's folder."""

import contextlib
import hashlib
import json
from collections.abc import Iterable
from collections.abc import Sequence as Items
from pathlib import Path
from typing import Any

import mlx.core as mx

from sharded_lm.objectives.dpo import gaps, key_of
from sharded_lm.rows.sequence import Bundle
from sharded_lm.training import display
from sharded_lm.training.batcher import Batcher, evaluating
from sharded_optim.integration import Cluster, Handle, files

FILE = "reference.json"
_STEP = "taking the reference"
# An adapter starts with no effect whatever these hold, and they follow the seed and the device.
_WITHOUT_EFFECT = (".lora_a", ".m")


def digest_of_config(model: Path) -> str:
    config = json.loads((model / "config.json").read_bytes())
    return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()


def digest_of_start(handle: Handle, config_sha256: str) -> str:
    checksums = sorted(handle.starting_checksums().items())
    telling = [item for item in checksums if not item[0].endswith(_WITHOUT_EFFECT)]
    own = hashlib.sha256(repr([config_sha256, telling]).encode()).hexdigest()
    first: str = handle.cluster.share(_STEP, own)[0]
    return first


def computed(batcher: Batcher, pairs: Iterable[Bundle]) -> dict[str, float]:
    """All ranks: the gaps under the weights that the model has now."""
    distinct = list({key_of(pair): pair for pair in pairs}.values())
    own: dict[str, float] = {}
    with evaluating(batcher.model):
        for part in batcher.own_parts(distinct, "reference"):
            (values,) = gaps(batcher.model, batcher.batches([part]), [len(part)])
            with batcher.cluster.naming_faults():
                mx.eval(values)
            own |= {key_of(pair): float(values[index]) for index, pair in enumerate(part)}
    return {key: gap for found in batcher.cluster.share(_STEP, own) for key, gap in found.items()}


class Reference:
    """Every method is for all ranks. A pair is found by its tokens, so the data may change."""

    def __init__(self, cluster: Cluster, folder: Path, start: str, resumes: bool) -> None:
        self._cluster, self._path, self._start = cluster, folder / FILE, start
        stored: list[Any] = [{}, None]
        if resumes and cluster.rank == 0:
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
                saved = json.loads(self._path.read_bytes())
                if saved["start_sha256"] == start:
                    stored = [
                        {k: float(gap) for k, gap in saved["gaps"].items()},
                        saved["drawn_as"],
                    ]
        # `drawn_as` is the run's own note of how it draws its rows.
        self.gaps, self.drawn_as = cluster.share(_STEP, stored)[0]

    def cover(self, batcher: Batcher, pairs: Items[Bundle]) -> None:
        """While the model still has its starting weights."""
        if missing := [pair for pair in pairs if key_of(pair) not in self.gaps]:
            display.say("dpo", f"scoring {len(missing):,} pairs with the starting weights")
            self.gaps |= computed(batcher, missing)

    def save(self) -> None:
        with self._cluster.together(_STEP), files.writing(self._path):
            if self._cluster.rank == 0:
                saved = {"start_sha256": self._start, "drawn_as": self.drawn_as, "gaps": self.gaps}
                files.write_text(self._path, json.dumps(saved))
