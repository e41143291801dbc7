import numpy as np
import pytest

from headrace.storage.ring import kernels

SIZES = [1, 4, 8, 16, 68, 2100]


@pytest.mark.parametrize("kept", [1.0, 0.9, 0.3])
@pytest.mark.parametrize("grid", [(1, 150), (3, 70), (40, 1)])
@pytest.mark.parametrize("transposed", [False, True])
def test_rows_land_in_their_slots_across_gaps_lines_and_the_rings_end(kept, grid, transposed):
    rng, capacity = np.random.default_rng(0), 256
    shape = grid[::-1] if transposed else grid
    leaves = [rng.integers(1, 256, (*shape, size), np.uint8) for size in SIZES]
    leaves = [leaf.swapaxes(0, 1) if transposed else leaf for leaf in leaves]
    plan = [
        (leaf.ctypes.data, 0, 0, *leaf.strides[:2], sum(SIZES[:place]), sum(SIZES), SIZES[place])
        for place, leaf in enumerate(leaves)
    ]
    select = np.flatnonzero(rng.random(grid) < kept)
    slots = (np.arange(len(select)) + capacity - 7) % capacity
    records = np.zeros((capacity, sum(SIZES)), np.uint8)
    expected = records.copy()
    expected[slots] = np.concatenate(leaves, -1).reshape(-1, sum(SIZES))[select]

    kernels.scatter_rows(np.array(plan), grid[1], select, slots, records.ravel(), True)

    np.testing.assert_array_equal(records, expected)
