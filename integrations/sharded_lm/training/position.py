"""A run's place in its data and its random streams, and the way back to it."""

import zlib
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from sharded_lm.compat.datasets import digest_of
from sharded_lm.training import display
from sharded_optim.integration import Cluster, random_words, set_random_key

Batches = Callable[..., Iterator[Any]]


class Position:
    """The trainer shuffles training and validation data with numpy's global generator.

    So we store only that generator's state at the run's start, and find our place by drawing the
    batches again as an uninterrupted run would have. That serves any `iterate_batches`.
    """

    def __init__(self, cluster: Cluster, args: Any, train_set: Any, valid_set: Any) -> None:
        self.cluster, self.args, self.valid_set = cluster, args, valid_set
        # The last iteration that ended in an update.
        self.iteration = 0
        self._key = random_words()
        _, words, *rest = _numpy_state()
        self._numpy = [words.astype("<u4").tobytes().hex(), *rest]
        self._validates_anew = False
        self._shape = {
            "batch_size": args.batch_size,
            "grad_accumulation_steps": args.grad_accumulation_steps,
            "train_rows": len(train_set) if hasattr(train_set, "__len__") else None,
            "steps_per_eval": args.steps_per_eval if valid_set else None,
        }
        self._digest = digest_of(train_set, args.max_seq_length) if cluster.rank == 0 else None

    def check_same_draws(self) -> None:
        """All ranks: under row shares, each takes its rows from the same batches."""
        seed = f"hash {zlib.crc32(repr(self._numpy).encode()):08x}"
        self.cluster.agree("starting to train", {"the seed of numpy's generator": seed})

    def updated(self, iteration: int) -> None:
        self.iteration, self._key = iteration, random_words()

    def validated(self) -> None:
        """Undo MLX's draws in a validation that an uninterrupted run would not have made."""
        if self._validates_anew:
            set_random_key(self._key)
            self._validates_anew = False

    def export(self) -> dict[str, Any]:
        """All ranks: what a checkpoint must hold."""
        ranks = self.cluster.share("saving a checkpoint", {"mlx": self._key, "numpy": self._numpy})
        data = self._shape | {"train_sha256": self._digest}
        return {"iteration": self.iteration, "data": data, "random": ranks}

    def restore(self, saved: dict[str, Any]) -> None:
        mine = saved["random"][self.cluster.rank % len(saved["random"])]
        self.iteration, self._key, self._numpy = saved["iteration"], mine["mlx"], mine["numpy"]
        for name, now in self._shape.items():
            if (then := saved["data"].get(name, now)) != now:
                display.say("note", f"{name} was {then} and is {now}, so the data's order changes")
        if (then := saved["data"].get("train_sha256")) and self._digest not in (None, then):
            display.say(
                "note",
                "the training data, or how it is cut or masked, differs from the checkpoint's",
            )

    def batches(self, iterate_batches: Batches, **keywords: Any) -> Iterator[Any]:
        """The training batches from here on."""
        if not self.iteration:
            yield from iterate_batches(**keywords)
            return
        text, place, has_gauss, gauss = self._numpy
        words = np.frombuffer(bytes.fromhex(text), "<u4")
        np.random.set_state(("MT19937", words, place, has_gauss, gauss))
        batches = iter(iterate_batches(**keywords))
        validation = {k: v for k, v in keywords.items() if k != "loop"} | {
            "dataset": self.valid_set
        }
        count = None if self.args.val_batches == -1 else max(0, self.args.val_batches)
        for iteration, _ in zip(range(1, self.iteration + 1), batches):
            if self._validates(iteration):
                deque(islice(iterate_batches(**validation), count), maxlen=0)
        set_random_key(self._key)
        for batch in islice(batches, 1):
            # The trainer validates before its first step, where an uninterrupted run would not.
            anew = bool(self.valid_set) and not self._validates(self.iteration + 1)
            self._validates_anew, before = anew, _numpy_state()
            yield batch
            if anew:
                np.random.set_state(before)
        yield from batches

    def _validates(self, iteration: int) -> bool:
        return bool(self.valid_set) and (
            iteration == 1 or iteration % self.args.steps_per_eval == 0
        )


def _numpy_state() -> Any:
    return np.random.get_state()
