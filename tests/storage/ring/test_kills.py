"""A process is killed with SIGKILL at each line of a write, an update, a claim and a save."""

import contextlib
import itertools

import numpy as np
import pytest

from headrace.storage import allocation
from headrace.storage.checkpoint.archive import Archive, ArchiveWriter
from headrace.storage.ring.priorities import Priorities
from headrace.storage.ring.queue import Queue
from tests.storage import rings
from tests.storage.rings import counting, new_ring, steps_in


@pytest.fixture(scope="module")
def killed():
    with rings.victims() as killed:
        yield killed


def shared(ring):
    return ring.layout, allocation.share_ring(ring, 0)


def assert_tree_adds_up(ring):
    tree = Priorities.of(ring).tree
    assert tree.total == tree.leaves.sum()
    assert tree.least == tree.leaves[tree.leaves > 0].min()
    assert np.count_nonzero(tree.leaves) == ring.size


@pytest.mark.parametrize("next_comes", ["a reader", "a writer"])
def test_a_killed_write_is_whole_or_absent_and_its_repeat_is_stored_once(killed, next_comes):
    outcomes, files = set(), {"ring.py", "priorities.py", "frames.py", "pool.py"}
    for line in itertools.count(1):
        ring = new_ring(8, alpha=1.0, compact=True)
        ring.write(counting(0, 8, position=1))
        if not killed(line, files, rings.write_on, *shared(ring)):
            break
        outcomes.add((ring.tail, ring.head))
        if next_comes == "a reader":
            assert steps_in(ring) == list(range(ring.tail, ring.head)), line
        ring.write(counting(8, 11, after=7, position=2))
        assert steps_in(ring) == list(range(3, 11)), line
        assert_tree_adds_up(ring)
        ring.write(counting(11, 17, after=10))
        assert steps_in(ring) == list(range(9, 17)), line
        frames = ring.columns[1]
        assert set(np.flatnonzero(frames.pool.last_use > ring.tail)) == set(frames.refs.flat)
    assert outcomes == {(0, 8), (3, 8), (3, 11)}


@pytest.mark.slow
def test_a_write_that_is_killed_in_the_heap_harms_no_held_or_later_value(killed):
    compress = ((rings.SEEN, "lz4"), (rings.WIDE, "lz4"))
    for line in itertools.count(1):
        ring = new_ring(8, compress=compress)
        ring.write(counting(0, 8, position=1))
        if not killed(line, {"bytes.py", "pool.py"}, rings.write_on, *shared(ring)):
            break
        assert steps_in(ring) == list(range(ring.tail, ring.head)), line
        ring.write(counting(8, 11, after=7, position=2))
        assert steps_in(ring) == list(range(3, 11)), line
    assert line > 50


def test_no_row_links_to_the_place_of_a_killed_write(killed):
    for line in itertools.count(1):
        ring = new_ring(16)
        ring.write(counting(0, 8))
        if not killed(line, {"ring.py"}, rings.write_on, *shared(ring)):
            break
        before = steps_in(ring)
        ring.write(counting(100, 104))
        assert steps_in(ring) == [*before, 100, 101, 102, 103], line
    assert line > 20


def test_a_killed_priority_update_blocks_nobody_and_leaves_sums_that_add_up(killed):
    torn = 0
    for line in itertools.count(1):
        ring = new_ring(80, alpha=1.0)
        ring.write(counting(0, 80))
        if not killed(line, {"priorities.py", "ring.py"}, rings.update_on, *shared(ring)):
            break
        torn += Priorities.of(ring).tree.total != Priorities.of(ring).tree.leaves.sum()
        assert steps_in(ring) == list(range(80))
        assert_tree_adds_up(ring)
        Priorities.of(ring).set_masses(np.array([1]), np.array([0.5]))
        assert Priorities.of(ring).tree.least == 0.5
    assert torn


def held_steps(ring):
    """Each row's step, in order. Its keys must agree."""
    items = rings.draw(ring, 50 * ring.capacity)
    seen = items.leaves[rings.SEEN]
    assert (items.leaves[rings.NEXT] == seen + 1).all()
    assert (items.leaves[rings.WIDE] == seen[:, None]).all()
    return seen[np.unique(items.ids, return_index=True)[1]].tolist()


@pytest.mark.parametrize("next_comes", ["a reader", "a writer", "an update", "another death"])
def test_a_killed_update_is_whole_or_absent(killed, next_comes):
    outcomes, files = set(), {"ring.py", "update.py", "fixed.py"}
    old, new = list(range(8)), [0, 101, 102, 3, 4, 105, 6, 7]
    for line in itertools.count(1):
        ring = new_ring(8)
        ring.write(counting(0, 8))
        if not killed(line, files, rings.rewrite_on, *shared(ring)):
            break
        expected = [old, new]
        if ring._words[5] & 1:  # The version. A kill inside the copy would leave any bytes.
            ring.fixed.write(counting(9, 10), None, 2, np.array([2]))
            expected = [new]
        if next_comes == "a writer":
            ring.write(counting(8, 10))
            expected = [[*steps[2:], 8, 9] for steps in expected]
        elif next_comes == "an update":
            rings.restate(ring, [0, 1], 200)
            expected = [[200, 201, *steps[2:]] for steps in expected]
        elif next_comes == "another death" and expected == [new] and True not in outcomes:
            for again in itertools.count(1):  # At each line of the repair.
                if not killed(again, files, rings.lock_on, *shared(ring)):
                    break
        found = held_steps(ring)
        assert found in expected, line
        outcomes.add(105 in found)
    assert outcomes == {False, True}


@pytest.mark.parametrize("read", [True, False])
def test_a_learner_killed_in_a_queue_loses_at_most_its_rows_and_blocks_nobody(killed, read):
    outcomes, files = set(), {"ring.py", "queue.py", "frames.py"}
    for line in itertools.count(1):
        ring = new_ring(8, queue=True, compact=True)
        ring.write(counting(0, 8))
        if not killed(line, files, rings.take_on, *shared(ring), read, True):
            break
        outcomes.add(tuple(rings.take(ring, 8, token=8)))
        Queue.of(ring).settle(8, True)
        assert ring.size == 0, line
        ring.write(counting(8, 16))
        assert rings.take(ring, 8, token=9) == list(range(8, 16)), line
    assert outcomes == {tuple(range(8)), tuple(range(3, 8))}


def test_a_shard_killed_while_it_serves_a_queue_loses_no_row(killed):
    """The learner asks again under the same token, and settles only the rows that reach it."""
    outcomes = set()
    for line in itertools.count(1):
        ring = new_ring(8, queue=True)
        ring.write(counting(0, 8))
        job = rings.take_on, *shared(ring), False, False
        if not killed(line, {"ring.py", "queue.py"}, *job):
            break
        outcomes.add(tuple(first := rings.take(ring, 2, token=7, own=False)))
        Queue.of(ring).settle(7, np.array(first))
        assert ring.size == 6, line
        assert sorted(first + rings.take(ring, 8, token=8)) == list(range(8)), line
    assert outcomes == {(0, 1), (3, 4)}


def test_a_kill_during_a_second_save_leaves_one_of_the_two(killed, tmp_path):
    path, outcomes = tmp_path / "saved", set()
    for line in itertools.count(1):
        first = ArchiveWriter(path)
        first.commit({"rows": first.add(np.arange(4))})
        first.abandon()
        assert [p for p in tmp_path.iterdir() if p.stat().st_size] == [path]
        if not killed(line, {"archive.py"}, rings.save_to, path):
            break
        with contextlib.closing(Archive(path)) as archive:
            outcomes.add(tuple(archive.array(archive.manifest["rows"])))
    assert outcomes == {(0, 1, 2, 3), (5, 6, 7, 8)}
