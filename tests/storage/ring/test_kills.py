"""A process is killed with SIGKILL at each line of a write, a priority update and a save."""

import contextlib
import itertools

import numpy as np
import pytest

from headrace.storage import allocation
from headrace.storage.checkpoint.archive import Archive, ArchiveWriter
from tests.storage import rings
from tests.storage.rings import counting, new_ring, steps_in


@pytest.fixture(scope="module")
def killed():
    with rings.victims() as killed:
        yield killed


def shared(ring):
    return ring.layout, allocation.share_ring(ring, 0)


def assert_tree_adds_up(ring):
    assert ring.tree.total == ring.tree.leaves.sum()
    assert ring.tree.least == ring.tree.leaves[ring.tree.leaves > 0].min()
    assert np.count_nonzero(ring.tree.leaves) == ring.size


@pytest.mark.parametrize("next_comes", ["a reader", "a writer"])
def test_a_killed_write_is_whole_or_absent_and_its_repeat_is_stored_once(killed, next_comes):
    outcomes, files = set(), {"ring.py", "tree.py", "frames.py", "columns.py", "writers.py"}
    for line in itertools.count(1):
        ring = new_ring(8, alpha=1.0, compact=True)
        ring.write(counting(0, 8, position=1), wait=True)
        if not killed(line, files, rings.write_on, *shared(ring)):
            break
        outcomes.add((ring.tail, ring.head))
        if next_comes == "a reader":
            assert steps_in(ring) == list(range(ring.tail, ring.head)), line
        ring.write(counting(8, 11, after=7, position=2), wait=True)
        assert steps_in(ring) == list(range(3, 11)), line
        assert_tree_adds_up(ring)
        ring.write(counting(11, 17, after=10), wait=True)
        assert steps_in(ring) == list(range(9, 17)), line
        assert ring.frames[0].available == ring.frames[0].reserved - len(
            set(ring.frames[0].refs.flat)
        )
    assert outcomes == {(0, 8), (3, 8), (3, 11)}


def test_no_row_links_to_the_place_of_a_killed_write(killed):
    for line in itertools.count(1):
        ring = new_ring(16)
        ring.write(counting(0, 8), wait=True)
        if not killed(line, {"ring.py"}, rings.write_on, *shared(ring)):
            break
        before = steps_in(ring)
        ring.write(counting(100, 104), wait=True)
        assert steps_in(ring) == [*before, 100, 101, 102, 103], line
    assert line > 20


def test_a_killed_priority_update_blocks_nobody_and_leaves_sums_that_add_up(killed):
    torn = 0
    for line in itertools.count(1):
        ring = new_ring(80, alpha=1.0)
        ring.write(counting(0, 80), wait=True)
        if not killed(line, {"tree.py", "ring.py"}, rings.update_on, *shared(ring)):
            break
        torn += ring.tree.total != ring.tree.leaves.sum()
        assert steps_in(ring) == list(range(80))
        assert_tree_adds_up(ring)
        ring.set_masses(np.array([1]), np.array([0.5]), wait=False)
        assert ring.tree.least == 0.5
    assert torn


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
