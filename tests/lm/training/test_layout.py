"""The rows' order, the schedule, and how an update is laid out."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from sharded_lm.rows import order
from sharded_lm.rows.layout import Layout, rows_by_rank
from sharded_lm.rows.sequence import Sequence
from sharded_lm.rows.sizes import Prices, padded
from sharded_lm.training.schedule import Schedule

PRICES = Prices(spares=True, target=0.1, pair=4e-5, start=256)


def dealt(lengths, batch_size, ranks=1, shares=None, starts=None, **more):
    """Rows with the same one of `starts` have all their tokens in common."""
    shares = shares or [1] * ranks
    layout = Layout(PRICES, 4096, shares, rows_by_rank(batch_size, shares), **more)
    starts = starts or range(len(lengths))
    found = layout.deal([(Sequence.after([s] * n, 0),) for s, n in zip(starts, lengths)])
    return [[[len(row) for (row,) in part.bundles] for part in parts] for parts in found]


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


def test_a_pass_more_is_taken_where_it_spares_much_padding():
    assert dealt([3000, 90, 80, 70], 4, may_split=True) == [[[3000]], [[90, 80, 70]]]
    assert dealt([120, 90, 80, 70], 4, may_split=True) == [[[120, 90, 80, 70]]]


def test_rows_that_start_alike_go_together():
    found = dealt([900, 901, 902, 903], 2, starts=[1, 2, 1, 2])
    assert sorted(sorted(own) for (own,) in found) == [[900, 902], [901, 903]]


def test_short_rows_fill_the_room_that_a_plan_has_made_for_a_long_one():
    assert dealt([90] * 8, 1, longest=384) == [[[90] * 4]] * 2


def test_ranks_get_their_shares_of_the_tokens():
    assert dealt([300, 90, 90, 90], 4, ranks=2) == [[[300], [90, 90, 90]]]
    assert dealt([500] * 4, 4, ranks=2, shares=[1, 3]) == [[[500], [500, 500, 500]]]
    assert dealt([50], 1, ranks=3) == [[[50], [], []]]


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.integers(2, 3000), min_size=1, max_size=30),
    st.integers(1, 8),
    st.lists(st.integers(1, 5), min_size=1, max_size=4),
    st.booleans(),
)
def test_each_sequence_is_taken_once_and_no_batch_is_larger_than_planned(
    lengths, batch_size, shares, may_split
):
    found = dealt(lengths, batch_size, len(shares), shares, may_split=may_split)
    assert sorted(n for by_rank in found for own in by_rank for n in own) == sorted(lengths)
    rows = rows_by_rank(batch_size, shares)
    assert may_split or len(found) <= -(-len(lengths) // sum(rows))
    longest = padded(max(lengths), 4096) - 1
    for by_rank in found:
        for own, most in zip(by_rank, rows):
            assert len(own) * (padded(max(own, default=0), 4096) - 1) <= most * longest
