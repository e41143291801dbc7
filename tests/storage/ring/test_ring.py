"""The ring's protocol between readers, writers and saves."""

import time

import numpy as np
import pytest

from headrace.storage.columns.gather import HostGather
from headrace.storage.ring import kernels
from headrace.storage.ring.pins import Pins
from headrace.storage.schema import ENDS, GAP
from headrace.storage.shm.mutex import BusyError
from tests.storage.rings import SEEN, counting, draw, new_ring, steps_in


@pytest.mark.parametrize("alpha", [None, 1.0])
def test_a_reader_that_is_always_overtaken_takes_the_lock_and_gets_valid_rows(alpha, monkeypatch):
    ring, gather, refused = new_ring(8, alpha=alpha), HostGather.__call__, []
    ring.write(counting(0, 8))

    def overtaken(*arguments):
        try:
            ring.write(counting(ring.head, ring.head + 8))
        except BusyError:
            refused.append(ring.head)
        return gather(*arguments)

    monkeypatch.setattr(HostGather, "__call__", overtaken)
    items = draw(ring, 16)
    assert refused == [ring.head]
    assert len(items) == 16
    assert (items.leaves[SEEN] == items.ids).all()


def test_a_repeated_write_is_dropped():
    ring = new_ring(8)
    for position in (1, 2, 2, 1):
        ring.write(counting(2 * position, 2 * position + 2, position=position))
    assert (ring.size, steps_in(ring)) == (4, [2, 3, 4, 5])


def test_a_save_holds_up_only_the_write_that_would_evict_its_rows():
    ring = new_ring(8)
    ring.write(counting(0, 6))
    assert Pins.of(ring).pin()[0] == range(6)
    ring.write(counting(6, 8))
    with pytest.raises(BusyError):
        ring.write(counting(8, 10))
    Pins.of(ring).release(2)
    ring.write(counting(8, 10))
    assert steps_in(ring) == list(range(2, 10))


def test_the_pins_of_a_dead_saver_expire(monkeypatch):
    monkeypatch.setattr("headrace.storage.ring.pins._LEASE_NS", 10**7)
    ring = new_ring(4)
    ring.write(counting(0, 4))
    Pins.of(ring).pin()
    time.sleep(0.02)
    ring.write(counting(4, 8))
    assert steps_in(ring) == [4, 5, 6, 7]


def test_a_walk_around_a_row_stays_in_its_episode_and_says_why_it_stops():
    ring, write = new_ring(10), counting(0, 10)
    write.flags[[4, 8]] = ENDS, GAP
    ring.write(write)
    ring.write(counting(10, 12, after=9))
    ids, is_pad = np.empty((5, 3), np.int64), np.empty((5, 3), bool)
    oldest, stops = np.empty(5, np.int64), np.empty(5, np.uint8)
    anchors, steps = np.array([3, 4, 6, 9, 11]), np.array([-2, 0, 1])
    kernels.around(ring.addresses[None], 0, anchors, steps, ids, is_pad, oldest, stops)
    assert ids.tolist() == [[2, 3, 4], [2, 4, 4], [5, 6, 7], [8, 9, 10], [9, 11, 11]]
    assert is_pad.tolist() == [[1, 0, 0], [0, 0, 1], [1, 0, 0], [1, 0, 0], [0, 0, 1]]
    assert oldest.tolist() == [-1, 2, 5, 8, 9]
    assert stops.tolist() == [kernels.MISSING, 0, 0, kernels.UNLINKED, kernels.MISSING]
