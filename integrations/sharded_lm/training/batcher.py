"""From rows to this rank's micro-batches, and their scores where no gradient is taken."""

import contextlib
import math
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from collections.abc import Sequence as Items
from typing import Any

import mlx.core as mx
from mlx.nn import Module

from sharded_lm.head.batch import MicroBatch
from sharded_lm.objectives.base import Objective, Sums
from sharded_lm.rows.batch import micro_batch
from sharded_lm.rows.layout import Layout, rows_by_rank
from sharded_lm.rows.sequence import Bundle
from sharded_lm.rows.sizes import Prices
from sharded_lm.rows.split import Rows
from sharded_lm.training.lower import LowerOutputs
from sharded_optim.integration import Cluster, progress, sparing_repeats

_READING = "reading rows"
# Means over some rows, by name. "loss" is one of them.
Scores = dict[str, float]


def layout_without_a_plan(
    model: Module, cluster: Cluster, args: Any, row_shares: Items[float] | None
) -> Layout:
    """All ranks. A micro-batch has at most a rank's share of `args.batch_size` rows."""
    shares = row_shares or [1] * cluster.size
    rows = rows_by_rank(args.batch_size, shares)
    return Layout(Prices.agreed(model, cluster), args.max_seq_length, shares, rows)


class Batcher:
    """Every method is for all ranks, inside `sparing`. The `layout` may change between updates."""

    def __init__(self, model: Any, cluster: Cluster, objective: Objective, layout: Layout) -> None:
        self.model, self.cluster, self.objective, self.layout = model, cluster, objective, layout
        self.lower: LowerOutputs | None = None

    def sparing(self) -> contextlib.AbstractContextManager[None]:
        return sparing_repeats(self.model.layers if self.layout.prices.spares else ())

    def bundles(self, split: Rows, rows: Iterable[int]) -> list[Bundle]:
        """Each rank lays out all of them and takes its own part, so they must be the same."""
        with self.cluster.together(_READING):
            bundles = [bundle for row in rows for bundle in self.objective.bundles(split[row])]
        checksum = 0
        for sequence in (sequence for bundle in bundles for sequence in bundle):
            checksum = zlib.crc32(
                sequence.tokens.tobytes() + sequence.is_target.tobytes(), checksum
            )
        fact = "the hash of their rows, from the data and its tokenizer"
        self.cluster.agree(_READING, {fact: f"{checksum:08x}"})
        return bundles

    def batches(self, parts: Items[list[Bundle]]) -> list[MicroBatch]:
        """For the micro-batches of one pass."""
        limit, prices = self.layout.limit, self.layout.prices
        batches = [micro_batch(own, limit, prices, self.objective.compares) for own in parts]
        if self.lower is None:
            return batches
        return self.lower.added_to(batches, [[s for b in own for s in b] for own in parts])

    def own_parts(self, bundles: Items[Bundle], verb: str) -> Iterator[list[Bundle]]:
        dealt = self.layout.deal(bundles)
        for done, parts in enumerate(dealt):
            progress.report(verb, done / len(dealt))
            yield parts[self.cluster.rank].bundles

    def scores(self, split: Rows, rows: Iterable[int]) -> Scores:
        objective = self.objective

        def sums_of(own: list[Bundle]) -> tuple[Sums, float]:
            given = self.batches([own]), [objective.constants(own)], mx.array(1.0)
            return objective.sums(self.model, *given), sum(map(objective.count, own))

        parts = self.own_parts(self.bundles(split, rows), "score")
        return means_over(self.model, self.cluster, map(sums_of, parts))


@contextlib.contextmanager
def evaluating(model: Module) -> Iterator[None]:
    model.eval()
    yield
    model.train()


def means_over(model: Module, cluster: Cluster, batches: Iterable[tuple[Sums, Any]]) -> Scores:
    """All ranks. `batches` gives each one's sums and its count, once it is asked for.

    The ranks add theirs up on the host, so no GPU waits for a slower rank.
    """
    totals: dict[str, float] = {"count": 0.0, "loss": 0.0}
    with evaluating(model):
        for sums, count in batches:
            with cluster.naming_faults():
                mx.eval(sums, count)
            for name, value in (sums | {"count": count}).items():
                totals[name] = totals.get(name, 0.0) + float(value)
            mx.clear_cache()
    in_all = Counter[str]()
    for own in cluster.share("the end of validation", totals):
        in_all.update(own)
    count = in_all.pop("count")
    return {name: total / count if count else math.nan for name, total in in_all.items()}
