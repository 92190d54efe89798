"""The usual loss and batches under a plain optimizer, where the trainer validates and saves."""

import itertools
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np

from sharded_lm.objectives.sft import Sft
from sharded_lm.rows import order
from sharded_lm.rows.batch import micro_batch
from sharded_lm.rows.split import Tokenized
from sharded_lm.training.position import seed_of


def textbook_keywords(args: Any) -> dict[str, Any]:
    """The trainer's `loss` and `iterate_batches`, for the updates that a sharded run would make."""
    world = mx.distributed.init()
    rank, ranks = world.rank(), world.size()
    objective = Sft()
    generator: Any = np.random.get_state()
    own_seed = mx.array([seed_of(generator[1])], mx.uint32)
    seed = int(mx.distributed.all_gather(own_seed, stream=mx.cpu)[0])

    def batches_of(split: Tokenized, rows: list[int]) -> Iterator[Any]:
        """This rank's, one for each `batch_size` rows."""
        for start in range(0, len(rows), args.batch_size):
            own = rows[start : start + args.batch_size][rank::ranks]
            bundles = [bundle for row in own for bundle in objective.bundles(split[row])]
            yield micro_batch(bundles, args.max_seq_length, prices=None)

    def iterate_batches(dataset: Any, loop: bool = False, **_: Any) -> Iterator[Any]:
        split = Tokenized(dataset, args.max_seq_length)
        if not loop:
            for batch in batches_of(
                split, order.sample(len(split), args.val_batches, args.batch_size)
            ):
                yield [batch], [None], 1 / mx.maximum(batch.weights.sum(), 1)
            return
        if not len(split):
            raise ValueError("The training set has no rows. Add some.")
        rows_in_order = order.Order(seed, len(split))
        size = args.batch_size * args.grad_accumulation_steps
        for start in itertools.count(0, size):
            rows = rows_in_order.rows(start, start + size)
            targets = sum(sequence.targets for row in rows for sequence in split[row].sequences)
            share = mx.array(args.grad_accumulation_steps * ranks / max(1, targets))
            yield from (([batch], [None], share) for batch in batches_of(split, rows))

    return {"loss": objective.of_pass, "iterate_batches": iterate_batches}
