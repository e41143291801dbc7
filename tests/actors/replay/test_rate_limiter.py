from hypothesis import given
from hypothesis import strategies as st

from headrace.actors.replay import rate_limiter
from headrace.storage.ring import kernels
from headrace.storage.shm.memory import Segment
from headrace.storage.shm.notifier import Notifier


@given(
    st.floats(0.01, 100),
    st.integers(0, 500),
    st.lists(st.tuples(st.booleans(), st.integers(1, 1000)), max_size=50),
)
def test_writers_and_learners_never_both_wait_and_neither_runs_away(ratio, min_size, calls):
    kernels.prepare("write")
    segment = Segment.create(rate_limiter.NBYTES)
    totals = rate_limiter.RateLimiter(
        segment, 0, Notifier(segment, rate_limiter.NBYTES), ratio, min_size
    )
    for is_write, rows in calls:
        if is_write and totals.may_write():
            totals.inserted(rows, counted=True)
        elif not is_write and totals.may_sample():
            totals.reserve(rows)
            totals.commit(rows)
        assert totals.may_write() or totals.may_sample()
        assert abs(totals.balance) <= 1000 * ratio + 1000 + 1e-6
