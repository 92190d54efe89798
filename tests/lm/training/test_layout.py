"""The rows' order, the schedule, and how an update is laid out."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from sharded_lm.planning.micro_batches import MicroBatches, padded
from sharded_lm.rows.sequence import Sequence
from sharded_lm.training import order
from sharded_lm.training.layout import Layout
from sharded_lm.training.schedule import Schedule


def dealt(lengths, batch_size, ranks=1, shares=None, rows=None):
    layout = Layout(MicroBatches.of(batch_size, ranks, shares), 4096)
    sequences = [Sequence.after([1] * length, 0) for length in lengths]
    found = layout.deal(sequences, rows or len(lengths))
    return [[list(map(len, own)) for own in by_rank] for by_rank in found]


def test_epochs_follow_end_to_end():
    want = [np.random.default_rng([7, epoch]).permutation(5).tolist() for epoch in range(3)]
    assert order.Order(7, 5).rows(3, 12) == want[0][3:] + want[1] + want[2][:2]


def test_a_sample_is_always_the_same_and_may_be_all():
    state = np.random.get_state()[1].copy()
    assert order.sample(9, 2, 2) == order.sample(9, 1, 4) != [0, 1, 2, 3]
    assert order.sample(9, -1, 4) == order.sample(9, 3, 4) == list(range(9))
    assert order.sample(9, 0, 4) == order.sample(0, 1, 4) == []
    assert (np.random.get_state()[1] == state).all()


def test_the_schedule_counts_from_the_first_run():
    schedule = Schedule(4, 13, accumulation=2, report_every=3, validate_every=5, save_every=7)
    events = [schedule.validates_before, schedule.reports_at, schedule.saves_at]
    events += [schedule.updates_at, schedule.checkpoints_at]
    assert [list(filter(event, schedule.iterations)) for event in events] == [
        [5, 10, 13],
        [6, 9, 12, 13],
        [7],
        [6, 8, 10, 12],
        [6, 12],
    ]


def test_rows_of_like_lengths_go_together():
    assert dealt([30, 900, 31, 890], 2) == [[[900, 890]], [[31, 30]]]


def test_ranks_get_their_shares_of_the_tokens():
    assert dealt([300, 90, 90, 90], 4, ranks=2) == [[[300], [90, 90, 90]]]
    assert dealt([50] * 4, 4, ranks=2, shares=[1, 3]) == [[[50], [50, 50, 50]]]
    assert dealt([50], 1, ranks=3) == [[[50], [], []]]


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.integers(2, 3000), min_size=1, max_size=30),
    st.integers(1, 8),
    st.lists(st.integers(1, 5), min_size=1, max_size=4),
    st.integers(1, 3),
)
def test_each_sequence_is_taken_once_and_no_batch_is_larger_than_planned(
    lengths, batch_size, shares, sequences_a_row
):
    rows = -(-len(lengths) // sequences_a_row)
    found = dealt(lengths, batch_size, len(shares), shares, rows)
    assert sorted(n for by_rank in found for own in by_rank for n in own) == sorted(lengths)
    sizes = MicroBatches.of(batch_size, len(shares), shares)
    assert len(found) <= sizes.count(len(lengths))
    for by_rank in found:
        for own, most in zip(by_rank, sizes.rows):
            assert len(own) * padded(max(own, default=0), 4096) <= most * padded(max(lengths), 4096)
