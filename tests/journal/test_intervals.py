from hypothesis import given, settings
from hypothesis import strategies as st

from simref.journal.intervals import IntervalSet


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20))))
def test_interval_set_matches_a_builtin_set(intervals):
    interval_set, expected_set = IntervalSet(), set()
    for start, stop in intervals:
        added = [seq for interval in interval_set.add_interval(start, stop) for seq in range(*interval)]
        assert added == sorted(set(range(start, stop)) - expected_set)
        expected_set.update(added)
