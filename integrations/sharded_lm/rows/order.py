"""The order of the rows. It depends on nothing but the seed and their number."""

import numpy as np

# Validation's rows are the same in every run, so that runs can be compared.
_SEED_OF_SAMPLES = 0


class Order:
    """Epochs follow each other end to end, each a permutation of its own."""

    def __init__(self, seed: int, rows: int) -> None:
        self._seed, self._rows = seed, rows
        self._epoch, self._permutation = -1, np.arange(0)

    def rows(self, start: int, stop: int) -> list[int]:
        """The rows at those places."""
        found: list[int] = []
        while start < stop:
            epoch, place = divmod(start, self._rows)
            if epoch != self._epoch:
                generator = np.random.default_rng([self._seed, epoch])
                self._epoch, self._permutation = epoch, generator.permutation(self._rows)
            taken = self._permutation[place : place + stop - start]
            found += taken.tolist()
            start += len(taken)
        return found

    def drawn(self, count: int) -> list[int]:
        """The rows among the first `count` places, once each, in the file's order."""
        return sorted(self.rows(0, min(count, self._rows)))


def sample(rows: int, batches: int, batch_size: int) -> list[int]:
    """The rows of a validation or a test of so many batches, or of all for -1."""
    return Order(_SEED_OF_SAMPLES, rows).drawn(rows if batches == -1 else batches * batch_size)
