"""The ring's protocol between readers, writers and saves."""

import time

import pytest

from headrace.storage.ring.columns import HostGather
from headrace.storage.shm.mutex import BusyError
from tests.storage.rings import SEEN, counting, draw, new_ring, steps_in


@pytest.mark.parametrize("alpha", [None, 1.0])
def test_a_reader_that_is_always_overtaken_takes_the_lock_and_gets_valid_rows(alpha, monkeypatch):
    ring, gather, refused = new_ring(8, alpha=alpha), HostGather.__call__, []
    ring.write(counting(0, 8), wait=True)

    def overtaken(*arguments):
        try:
            ring.write(counting(ring.head, ring.head + 8), wait=False)
        except BusyError:
            refused.append(ring.head)
        return gather(*arguments)

    monkeypatch.setattr(HostGather, "__call__", overtaken)
    with pytest.raises(BusyError):
        draw(ring, 16, wait=False)
    items = draw(ring, 16)
    assert refused == [ring.head]
    assert len(items) == 16
    assert (items.leaves[SEEN] == items.ids).all()


def test_a_repeated_write_is_dropped():
    ring = new_ring(8)
    for position in (1, 2, 2, 1):
        ring.write(counting(2 * position, 2 * position + 2, position=position), wait=True)
    assert (ring.size, steps_in(ring)) == (4, [2, 3, 4, 5])


def test_a_save_holds_up_only_the_write_that_would_evict_its_rows():
    ring = new_ring(8)
    ring.write(counting(0, 6), wait=True)
    assert ring.begin_hold() == range(6)
    ring.write(counting(6, 8), wait=False)
    with pytest.raises(BusyError):
        ring.write(counting(8, 10), wait=False)
    ring.hold(2)
    ring.write(counting(8, 10), wait=False)
    assert steps_in(ring) == list(range(2, 10))


def test_the_hold_of_a_dead_saver_lapses(monkeypatch):
    monkeypatch.setattr("headrace.storage.ring.ring._LEASE_NS", 10**7)
    ring = new_ring(4)
    ring.write(counting(0, 4), wait=True)
    ring.begin_hold()
    time.sleep(0.02)
    ring.write(counting(4, 8), wait=True)
    assert steps_in(ring) == [4, 5, 6, 7]
