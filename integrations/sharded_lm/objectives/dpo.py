"""Direct preference optimization (arXiv 2305.18290), with no second model.

A pair's *gap* is the log-probability of its chosen answer less that of its rejected one. Its
*margin* is beta times how far training has widened that gap, and its loss is -log sigmoid(margin).
"""

import hashlib
import math
from collections.abc import Mapping
from collections.abc import Sequence as Items

import mlx.core as mx
from mlx.nn import Module

from sharded_lm.head.batch import MicroBatch
from sharded_lm.head.per_token import target_logprobs
from sharded_lm.objectives.base import Objective, Sums
from sharded_lm.rows.sequence import Bundle, Row

# The scores of the reference itself. Computed, they would rank its pairs by rounding errors.
AT_THE_START = {"loss": math.log(2), "margin": 0.0, "accuracy": 0.0}


class Dpo(Objective):
    compares = True

    def __init__(self, beta: float) -> None:
        self._beta, self.settings = beta, (beta,)
        # By `key_of` a pair: its gap under the run's starting weights. Fill it in before any loss.
        self.reference: Mapping[str, float] = {}

    def bundles(self, row: Row) -> list[Bundle]:
        return [row.sequences] if row.sequences else []

    def count(self, bundle: Bundle) -> int:
        return 1

    def constants(self, bundles: Items[Bundle]) -> mx.array:
        return mx.array([self.reference[key_of(bundle)] for bundle in bundles])

    def sums(
        self,
        model: Module,
        batches: Items[MicroBatch],
        constants: Items[mx.array | None],
        share: mx.array,
    ) -> Sums:
        references = [reference for reference in constants if reference is not None]
        found = gaps(model, batches, [reference.size for reference in references])
        # A rank with no pair must still take its part in backward.
        nothing = 0 * mx.concatenate(found).sum()
        own = [gap[: reference.size] - reference for gap, reference in zip(found, references)]
        margins = self._beta * mx.concatenate(own)
        sums = {"loss": mx.logaddexp(0, -margins), "margin": margins, "accuracy": margins > 0}
        return {name: each.sum() * share + nothing for name, each in sums.items()}


def gaps(model: Module, batches: Items[MicroBatch], pairs: Items[int]) -> list[mx.array]:
    """For each batch, those of its `pairs`, or one that means nothing if it has none."""
    found = []
    for batch, logprobs, count in zip(batches, target_logprobs(model, batches), pairs):
        assert batch.owners is not None
        # A rejected answer's weights are negative. A filler's value may be infinite.
        signed = mx.where(batch.weights != 0, logprobs, 0) * batch.weights
        found.append(((batch.owners == mx.arange(max(1, count))[:, None]) * signed).sum(axis=1))
    return found


def key_of(pair: Bundle) -> str:
    digest = hashlib.blake2b(digest_size=12)
    for sequence in pair:
        digest.update(f"{sequence.sign} {len(sequence)}".encode())
        digest.update(sequence.tokens.tobytes() + sequence.is_target.tobytes())
    return digest.hexdigest()
