"""Which rows mlx-lm's trainer will draw, worked out without making a batch."""

from typing import Any

import numpy as np
from mlx_lm.tuner.datasets import CacheDataset


class Draws:
    """The batches of one split as `iterate_batches` makes them, and which have been drawn."""

    def __init__(self, rows: CacheDataset, batch_size: int) -> None:
        # `itemlen` counts a raw row's fields, not its tokens, so most files keep their order.
        order = np.array(sorted(range(len(rows)), key=rows.itemlen), dtype=np.int64)
        self.batches = len(order) // batch_size
        whole = self.batches * batch_size
        self._rows = order[:whole].reshape(self.batches, batch_size)
        self._drawn = np.zeros(self.batches, dtype=bool)
        # The rows that do not fill a batch. No pass ever draws them.
        self.left_over: list[int] = sorted(order[whole:].tolist())

    def one_pass(self, random: np.random.RandomState, count: int) -> None:
        """Shuffle the batches and draw `count` of them, or all for -1."""
        if count == -1:
            count = self.batches
        if count > 0:
            self._drawn[random.permutation(self.batches)[:count]] = True

    def complete(self) -> bool:
        return bool(self._drawn.all())

    def rows(self) -> list[int]:
        """The rows drawn on any rank, in the file's order."""
        drawn: list[int] = np.sort(self._rows[self._drawn], axis=None).tolist()
        return drawn


def foresee(args: Any, *splits: CacheDataset) -> list[Draws]:
    """The draws from the train, valid and test sets, given numpy's generator as it is now."""
    train, valid, test = draws = [Draws(rows, args.batch_size) for rows in splits]
    random = np.random.RandomState()
    random.set_state(np.random.get_state())
    validates = valid.batches > 0 and args.val_batches != 0
    tests_a_sample = args.test and 0 < args.test_batches < test.batches
    iters = args.iters if args.train and train.batches else 0
    for step in range(1, iters + 1):
        new_pass = (step - 1) % train.batches == 0
        if new_pass:
            train.one_pass(random, iters - step + 1)
        if validates and (step in (1, iters) or step % args.steps_per_eval == 0):
            valid.one_pass(random, args.val_batches)
        # Every later step would draw the same rows again.
        if new_pass and not tests_a_sample and (not validates or valid.complete()):
            break
    if args.test:
        test.one_pass(random, args.test_batches)
    return draws
