"""The arrays of one micro-batch: its padded inputs, and the least of them that must be computed."""

from collections.abc import Sequence as Items

import mlx.core as mx
import numpy as np

from sharded_lm.head.batch import MicroBatch
from sharded_lm.rows.sequence import Bundle, Sequence
from sharded_lm.rows.sizes import Prices, Size, histories_of, padded
from sharded_optim.integration import PADDING, Distinct, rounded_up

# Summing the gradients of repeated tokens costs about this share of computing them all.
_WORTH_SHARING = 0.04


def micro_batch(
    bundles: Items[Bundle], limit: int, prices: Prices | None, by_bundle: bool = False
) -> MicroBatch:
    """With no `prices` it has mlx-lm's shape. Unless `by_bundle`, equal targets become one.

    With no bundle it is a short row with no target, since a rank must still serve its shards.
    """
    sequences = [sequence for bundle in bundles for sequence in bundle]
    owners = [number for number, bundle in enumerate(bundles) for _ in bundle]
    if not sequences:
        sequences, owners = [Sequence.after([0], 1)], [0]
    length = padded(max(map(len, sequences)), limit) - 1
    tokens = np.zeros((len(sequences), length + 1), np.int32)
    marks = np.zeros((len(sequences), length), np.float32)
    for row, sequence in enumerate(sequences):
        tokens[row, : len(sequence)] = sequence.tokens
        marks[row, : len(sequence) - 1] = sequence.sign * sequence.is_target[1:]
    columns = np.stack([tokens[:, 1:].reshape(-1), np.repeat(owners, length)]).astype(np.int32)
    inputs, weights = mx.array(tokens[:, :-1]), marks.reshape(-1)
    whole = MicroBatch(inputs, None, mx.array(columns[0]), mx.array(weights), mx.array(columns[1]))
    if prices is None or not bundles:
        return whole

    histories = _histories(sequences, length, prices.spares)
    distinct = Distinct.of(histories) if prices.spares else None
    (places,) = weights.nonzero()
    keys = [histories.reshape(-1)[places], columns[0, places], columns[1, places] * by_bundle]
    _, firsts, groups = np.unique(np.stack(keys), axis=1, return_index=True, return_inverse=True)
    size = min(rounded_up(len(firsts)), inputs.size)
    computed = len(distinct.places) if distinct else inputs.size
    if not prices.is_worth_a_shape(Size(len(sequences), length, computed, size)):
        return whole

    def filled(column: np.ndarray) -> mx.array:
        return mx.array(np.pad(column, (0, size - len(column))))

    summed = np.bincount(groups.reshape(-1), weights[places]).astype(np.float32)
    places = places[firsts].astype(np.int32)
    targets, owned_by = map(filled, columns[:, places])
    return MicroBatch(inputs, filled(places), targets, filled(summed), owned_by, distinct)


def _histories(sequences: list[Sequence], length: int, may_share: bool) -> np.ndarray:
    apart = histories_of(sequences, length, PADDING, share=False)
    if not may_share or len(sequences) == 1:
        return apart
    shared = histories_of(sequences, length, PADDING, share=True)
    return shared if (shared != apart).sum() >= _WORTH_SHARING * (apart != PADDING).sum() else apart
