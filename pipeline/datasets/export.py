"""Streaming a buffer's episodes into a Minari dataset.

Invariant: within an exported episode, each observation is the one that the step before it led to.
Where a step is missing, the episode ends truncated, and another begins. The metadata lists the
episodes that lack their start or their end, so `load` doesn't take them for whole ones.
"""

import itertools
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from headrace.actors.replay.client import Client
from headrace.actors.runtime.deadline import Deadline
from headrace.datasets.dataset import NEXT_OBSERVATION
from headrace.datasets.steps import chunk_rows, unequal_rows
from headrace.datasets.thread import FileThread, progress
from headrace.storage.errors import DatasetError, SchemaError, key_name, missing_key
from headrace.storage.ring.episodes import LAST, InOrder, in_order
from headrace.storage.sample.batch import Batch
from headrace.storage.sample.request import Request
from headrace.storage.sample.windows import Window
from headrace.storage.schema import (
    ACTION,
    CARRIERS,
    ENDS,
    IS_INIT,
    OBSERVATION,
    REWARD,
    TERMINATES,
    TRUNCATED,
    Array,
    Arrays,
    Key,
    Schema,
    under,
)
from headrace.storage.threads import shielded


async def export(client: Client, path: str, env: Any) -> int:
    """Returns the number of rows written."""
    await client.sync()
    if (layout := client.layout) is None or not client.size():
        raise DatasetError(f"Can't export to {path!r}: the buffer has no rows.")
    request = Request(Window(), _exported(layout.schema))
    request.fit(layout)
    size, total = chunk_rows(request.item_bytes), 0
    async with FileThread() as thread:
        episodes = await thread.run(_EpisodeCutter, Path(path), env, layout.schema, thread.stack)
        writing = thread.start(lambda: None)
        held = await client.on_rings(in_order, dict.fromkeys(range(layout.spec.shards)))
        episodes.none_evicted = client.counts(client.statuses())["inserted"] == client.size()
        rows = sum(len(order.ids) for order in held.values())
        with progress(f"Exporting {Path(path).name!r}", rows) as advance:
            for _, order in sorted(held.items()):
                for start, stop in _cuts(order.flags, size):
                    wanted = InOrder(order.ids[start:stop], order.flags[start:stop])
                    batch = await client.get(request, wanted.ids, None, Deadline("export()"))
                    await shielded(writing)  # The last rows were written while these were read.
                    writing = thread.start(episodes.write, wanted, batch)
                    total += len(batch)
                    advance(stop - start)
            await shielded(writing)
            if not total:
                raise DatasetError(
                    f"Can't export to {path!r}: every row was evicted before it could be read. "
                    "Pause the writers first."
                )
            await thread.run(episodes.writer.commit)
    return total


def _exported(schema: Schema) -> list[Key]:
    """The keys to read. Refuses a schema that a Minari dataset can't hold."""
    for root in (OBSERVATION, ACTION):
        if not any(under(key, root) for key in schema):
            raise missing_key(root, "export()", schema)
    keys = [key for key in schema if under(key, OBSERVATION) or under(key, ACTION)] + [REWARD]
    for key in [*keys, *(("next", *key) for key in keys if under(key, OBSERVATION))]:
        if (field := schema.get(key)) is None:
            raise missing_key(key, "export()", schema)
        if field.dtype in CARRIERS or field.numpy.kind not in "biuf" or "/" in "".join(key):
            raise SchemaError(
                f"export() can't write {key_name(key)}, which is {field}: it takes numpy's "
                "real types, and names without '/'. Use save()."
            )
        if under(key, NEXT_OBSERVATION) and field != schema[key[1:]]:
            raise SchemaError(
                f"{key_name(key)} is {field} and {key_name(key[1:])} is {schema[key[1:]]}, but a "
                "Minari dataset has one array for both. Use save()."
            )
    return [*keys, NEXT_OBSERVATION, *(key for key in (TRUNCATED, IS_INIT) if key in schema)]


def _cuts(flags: Array, size: int) -> list[tuple[int, int]]:
    """Runs of at most `size` rows, which end with an episode where one ends in them."""
    stops, cuts = np.flatnonzero(flags & LAST) + 1, [0]
    while cuts[-1] < len(flags):
        within = stops.searchsorted(cuts[-1] + size, "right")
        whole = within and stops[within - 1] > cuts[-1]
        cuts.append(int(stops[within - 1]) if whole else cuts[-1] + size)
    return list(itertools.pairwise(cuts))


class _EpisodeCutter:
    """Cuts rows into episodes for a writer. An episode may go on in the next call.

    Attributes:
        none_evicted: Without `is_init`, only this shows that an episode's first row is its start.
    """

    def __init__(self, path: Path, env: Any, schema: Schema, stack: ExitStack) -> None:
        # Late, as a buffer needs no Gymnasium.
        from headrace.datasets.minari_writer import MinariWriter

        self.writer = MinariWriter(path, env, schema, stack)
        self.none_evicted = False
        self._observed = [key for key in schema if under(key, OBSERVATION)]
        self._awaited: Arrays = {}  # The observation with which the last episode goes on.
        self._after_last = True  # The ring holds no later step of the latest row's episode.

    def write(self, wanted: InOrder, batch: Batch) -> None:
        awaited, self._awaited = self._awaited, {}
        after_last = np.append(self._after_last, wanted.flags & LAST != 0)
        self._after_last = after_last[-1]
        if not batch:
            return
        rows, places = batch.on_host().leaves, np.arange(len(batch))
        if len(batch) < len(wanted.ids):
            places = np.flatnonzero(np.isin(wanted.ids, batch.ids))
        flags = wanted.flags[places]
        last = (flags & LAST != 0) | (np.diff(places, append=len(wanted.ids)) > 1)
        for key in self._observed:
            last[unequal_rows(rows["next", *key][:-1], rows[key][1:])] = True
        goes_on = bool(awaited) and places[0] == 0
        goes_on &= not any(len(unequal_rows(awaited[key], rows[key][:1])) for key in awaited)
        if not last[-1]:
            self._awaited = {key: rows["next", *key][-1:].copy() for key in self._observed}
        last[-1] = True
        terminated = flags & TERMINATES != 0
        truncated = last & ~terminated
        if TRUNCATED in rows:  # A step can be both.
            truncated |= (flags & ENDS != 0) & rows[TRUNCATED].reshape(len(last), -1).any(1)
        if IS_INIT in rows:
            starts = rows[IS_INIT].reshape(len(last), -1).any(1)
        else:
            starts = after_last[places] & self.none_evicted
        rewards = rows[REWARD][:, 0] if rows[REWARD].shape[1:] == (1,) else rows[REWARD]
        for start, stop in itertools.pairwise([0, *(np.flatnonzero(last) + 1).tolist()]):
            steps = slice(start, stop)
            arrays = {
                "rewards": rewards[steps],
                "terminations": terminated[steps],
                "truncations": truncated[steps],
            }
            for name, (key, dtype) in self.writer.keys.items():
                array = rows[key][steps]
                if under(key, OBSERVATION):
                    array = np.concatenate([array, rows["next", *key][stop - 1 : stop]])
                arrays[name] = array.astype(dtype, copy=False)
            if start == 0 and goes_on:
                self.writer.extend(arrays)
            else:
                may_grow = stop == len(last) and bool(self._awaited)
                self.writer.add(arrays, has_start=starts[start], may_grow=may_grow)
            if flags[stop - 1] & ENDS:
                self.writer.mark_ended()
