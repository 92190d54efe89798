"""A run's place in its data and its random streams, as a checkpoint holds it."""

import math
import zlib
from typing import Any

import numpy as np

from sharded_lm.rows.split import Rows
from sharded_lm.training import display
from sharded_optim.integration import Cluster, random_words, set_random_key

_STARTING = "starting to train"


class Position:
    """It starts at the beginning. `restore` and each update move it on.

    `args` are the trainer's. The run ends after `most_rows` rows, if that is set, and otherwise
    after `args.iters` iterations.
    """

    def __init__(self, cluster: Cluster, args: Any, train: Rows, most_rows: int | None) -> None:
        self._cluster, self._args, self._most_rows = cluster, args, most_rows
        # The last iteration that ended in an update.
        self.iteration = 0
        # The rows drawn so far, which is the place in their order.
        self.rows = 0
        # How many more of `iters` are used up than `iteration` says, after a change of the split.
        self._ahead = 0
        self._key = random_words()
        generator: Any = np.random.get_state()
        _, words, *rest = generator
        self._numpy = [words.astype("<u4").tobytes().hex(), *rest]
        self.seed: int = cluster.share(_STARTING, seed_of(words))[0]
        self._shape = {
            "batch_size": args.batch_size,
            "grad_accumulation_steps": args.grad_accumulation_steps,
            "train_rows": len(train) or None,
        }
        self._digest = train.digest() if cluster.rank == 0 else None

    def last_iteration(self) -> int:
        accumulation: int = self._args.grad_accumulation_steps
        if self._most_rows is None:
            return int(self._args.iters) - self._ahead
        updates = (self._most_rows - self.rows) / (self._args.batch_size * accumulation)
        return self.iteration + max(0, math.ceil(float(updates))) * accumulation

    def take_rows(self, count: int) -> tuple[int, int]:
        """The places at which the next update's rows start and stop."""
        start = self.rows
        self.rows = min(start + count, self._most_rows or start + count)
        return start, self.rows

    def updated(self, iteration: int) -> None:
        self.iteration, self._key = iteration, random_words()

    def restore_key(self) -> None:
        set_random_key(self._key)

    def rewind_numpy(self) -> None:
        """To where its global generator was when the first run began."""
        text, place, has_gauss, gauss = self._numpy
        np.random.set_state(("MT19937", _words(text), place, has_gauss, gauss))

    def check_same_draws(self) -> None:
        """All ranks: under row shares, each takes its rows from the same batches."""
        seed = f"hash {zlib.crc32(repr(self._numpy).encode()):08x}"
        self._cluster.agree(_STARTING, {"the seed of numpy's generator": seed})

    def export(self) -> dict[str, Any]:
        """All ranks: what a checkpoint must hold."""
        ranks = self._cluster.share("saving a checkpoint", {"mlx": self._key, "numpy": self._numpy})
        return {
            "iteration": self.iteration,
            "rows": self.rows,
            "iters_used": self.iteration + self._ahead,
            "data": self._shape | {"train_sha256": self._digest},
            "random": ranks,
        }

    def restore(self, saved: dict[str, Any]) -> None:
        mine, then = saved["random"][self._cluster.rank % len(saved["random"])], saved["data"]
        self.iteration, self._key, self._numpy = saved["iteration"], mine["mlx"], mine["numpy"]
        self.seed = seed_of(_words(saved["random"][0]["numpy"][0]))
        # The first releases kept no count of rows.
        self.rows = saved.get("rows", self.iteration * then["batch_size"])
        self._ahead = self._iters_used(saved) - self.iteration
        self.restore_key()
        if then["train_rows"] != self._shape["train_rows"]:
            now = self._shape["train_rows"]
            display.say(
                "note", f"train_rows was {then['train_rows']} and is {now}, so their order changes"
            )
        if (digest := then.get("train_sha256")) and self._digest not in (None, digest):
            display.say(
                "note",
                "the training data, or how it is cut or masked, differs from the checkpoint's",
            )

    def _iters_used(self, saved: dict[str, Any]) -> int:
        """The same update in another split is the same run, so its iterations are counted anew."""
        used: int = saved.get("iters_used", self.iteration)
        names = ("batch_size", "grad_accumulation_steps")
        then, now = ([shape[name] for name in names] for shape in (saved["data"], self._shape))
        if then == now:
            return used
        if math.prod(then) == math.prod(now):
            used = used // then[1] * now[1]
            effect = f"Updates are as they were, and those made so far count as {used:,} of iters"
        else:
            effect = f"An update had {math.prod(then):,} rows, and now has {math.prod(now):,}"
        changes = [f"{n} was {a} and is {b}" for n, a, b in zip(names, then, now) if a != b]
        display.say("note", f"{', and '.join(changes)}. {effect}")
        return used


def seed_of(words: np.ndarray) -> int:
    """After `np.random.seed(n)`, the first word of numpy's global generator is `n`."""
    return int(words[0])


def _words(text: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(text), "<u4")
