"""Writing new values into stored rows, or along the windows that start at them."""

from dataclasses import dataclass

import numpy as np

from headrace.storage.ring.ring import Ring
from headrace.storage.ring.rows import Rows
from headrace.storage.sample.rings import Rings
from headrace.storage.schema import Array


@dataclass(frozen=True)
class Update:
    """Values on a grid of `[windows, steps]`, for the windows that begin at the ids `starts`.

    Attributes:
        cross: Whether windows run on into their env's next episode.
        mask: Which of the grid's rows are to be written, if not all.
    """

    starts: Array
    rows: Rows
    cross: bool = False
    mask: Array | None = None

    def select(self, places: Array) -> "Update":
        """A copy of some of the windows."""
        steps = self.rows.grid[1]
        rows, grid = (places[:, None] * steps + np.arange(steps)).ravel(), (len(places), steps)
        leaves = {key: leaf.some(rows, grid) for key, leaf in self.rows.leaves.items()}
        mask = None if self.mask is None else self.mask[places]
        return Update(self.starts[places], Rows(leaves, grid), self.cross, mask)

    def apply(self, rings: Rings, *, wait: bool) -> None:
        """Rewrite the rows that these rings still hold. They must be the starts' own rings."""
        ids, steps = self.starts.copy(), self.rows.grid[1]
        if steps > 1:
            ids = rings.follow(ids, steps, cross=self.cross)[0]
            ids[~rings.valid(self.starts.copy())[0]] = -1  # The links of an evicted row mislead.
        if self.mask is not None:
            ids[~self.mask.reshape(ids.shape)] = -1
        for ring in rings.by_shard.values():
            ring.rewrite(ids.ravel(), self.rows, wait=wait)


def apply_to(ring: Ring, update: Update) -> None:
    update.apply(Rings(ring.layout, {ring.shard: ring}), wait=True)
